# ResNet-18 with torchvision's V1 recipe. Published: 69.8% top-1, 89.1% top-5.
# Source: pytorch/vision, references/classification/train.py with its defaults, on 8 GPUs (IMAGENET1K_V1).
# Differs: in the ways that resnet50-v1 lists.
extends: resnet50-v1
model: resnet18
