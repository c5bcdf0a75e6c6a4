# Fine-tunes pretrained weights on your own class folders.
# A fifth of each class is held out for validation:
#   kilonet train finetune --init hf:timm/resnet18.a1_in1k --data photos --out runs/photos
model: resnet18
holdout: 0.2
epochs: 10
batch: 16
label_smoothing: 0.1
optimizer: {name: sgd, lr: 0.02, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: cosine, warmup_epochs: 1}
augment: {crop_scale: [0.35, 1.0], flip: true}
