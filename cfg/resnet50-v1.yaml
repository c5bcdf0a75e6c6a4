# ResNet-50 with torchvision's V1 recipe. Published: 76.1% top-1, 92.9% top-5.
# Source: pytorch/vision, references/classification/train.py with its defaults, on 8 GPUs (IMAGENET1K_V1).
# Differs: each epoch drops its last incomplete batch. A GPU computes in bf16. JPEGs are decoded at a reduced scale
# where the crop allows it.
model: resnet50
decoding: torchvision
epochs: 90
batch: 256
micro_batch: 32
zero_init: false
optimizer: {name: sgd, lr: 0.1, base_batch: 256, momentum: 0.9, weight_decay: 1e-4, decay_all: true}
schedule: {name: step, milestones: [30, 60], factor: 0.1}
