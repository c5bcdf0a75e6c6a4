# ResNet-50 with torchvision's V2 recipe. Published: 80.9% top-1, 95.4% top-5.
# Source: pytorch/vision, references/classification/train.py, with the command in its issue 3995 (IMAGENET1K_V2).
# As there, the EMA's decay follows the batch size and the epochs.
# Differs: the learning rate changes at every update instead of every epoch. torchvision updates its EMA every 32
# updates, whereas this one is updated every time, by 1/32 as much. The classifier's bias has no weight decay. Images
# are rounded to 8 bits after mixup.
model: resnet50
decoding: torchvision
image_size: 176
val_size: 224
val_resize: 232
epochs: 600
batch: 1024
micro_batch: 128
label_smoothing: 0.1
zero_init: false
ema_decay: 0.999966
optimizer: {name: sgd, lr: 0.5, base_batch: 1024, momentum: 0.9, weight_decay: 2e-5}
schedule: {name: cosine, warmup_epochs: 5, warmup_start: 0.01}
augment: {trivial: true, erase: 0.1, mixup: 0.2, cutmix: 1.0, repeats: 4}
