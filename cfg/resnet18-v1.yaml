# ResNet-18 by torchvision's first recipe. Published: 69.8% top-1, 89.1% top-5.
# Source: pytorch/vision, references/classification/train.py with its defaults, on 8 GPUs (IMAGENET1K_V1).
# Differs: as resnet50-v1 does.
extends: resnet50-v1
model: resnet18
