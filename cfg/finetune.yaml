# Fine-tunes pretrained weights on your own data set, even a small or imbalanced one.
#   kilonet train finetune --init hf:timm/resnet18.a1_in1k --data photos --out runs/photos
# If the data set has no validation split, a fifth of each class is held out. The architecture of the --init weights
# replaces the model below. Images are not flipped, because that would confuse classes such as left and right.
# docs/performance.md gives the measured accuracy.
model: resnet18
holdout: 0.2
sampling: balanced
epochs: 10
batch: 16
fit_classifier: true
freeze_statistics: true
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {name: cosine, warmup_epochs: 1}
augment: {crop_scale: [0.35, 1.0], flip: false}
