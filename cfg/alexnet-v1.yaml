# AlexNet with torchvision's V1 recipe. Published: 56.5% top-1, 79.1% top-5.
# Source: pytorch/vision, references/classification/train.py with --lr 1e-2, on 8 GPUs (IMAGENET1K_V1).
# Differs: in the ways that resnet50-v1 lists.
extends: resnet50-v1
model: alexnet
optimizer: {lr: 0.01}
