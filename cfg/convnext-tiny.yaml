# ConvNeXt-T. Published: 82.1% top-1.
# Source: facebookresearch/ConvNeXt, TRAINING.md and the defaults of main.py.
# Differs: erasing's noise is clipped to the range of 8-bit pixels. Mixup and cutmix pair each image with its neighbour,
# where timm reverses the batch. The EMA starts when the warm-up ends. A GPU computes in bf16.
model: convnext_tiny
decoding: torchvision
val_resize: 256
interpolation: bicubic
epochs: 300
batch: 4096
micro_batch: 256
label_smoothing: 0.1
stochastic_depth: 0.1
ema_decay: 0.9999
optimizer: {name: adamw, lr: 4e-3, lr_scaling: linear, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 20, min_lr: 1e-6}
augment: {rand_magnitude: 9, erase: 0.25, erase_mode: pixel, mixup: 0.8, cutmix: 1.0}
