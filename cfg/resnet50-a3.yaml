# ResNet-50 with A3, the shortest of timm's procedures. Published: 78.1% top-1, 93.8% top-5.
# Source: the same as for resnet50-a1, whose model card also gives this accuracy.
# Differs: in the ways that resnet50-a1 lists.
extends: resnet50-a1
image_size: 160
val_size: 224
epochs: 100
label_smoothing: 0
stochastic_depth: 0
optimizer: {lr: 8e-3, weight_decay: 0.02}
augment: {rand_magnitude: 6, mixup: 0.1, repeats: 1}
