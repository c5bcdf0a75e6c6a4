# DeiT-S, without distillation. Published: 79.9% top-1.
# Source: facebookresearch/deit, README_deit.md and the defaults of main.py.
# Differs: the learning rate changes at every update, and its cosine starts after the warm-up. Erasing's noise is
# clipped to the range of 8-bit pixels. Mixup and cutmix pair each image with its neighbour, where timm reverses the
# batch. There is no EMA, which the source keeps but does not validate. A GPU computes in bf16, not float16.
model: deit_small_patch16_224
decoding: torchvision
val_resize: 256
interpolation: bicubic
epochs: 300
batch: 1024
micro_batch: 256
label_smoothing: 0.1
stochastic_depth: 0.1
optimizer: {name: adamw, lr: 5e-4, base_batch: 512, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 5, warmup_start: 0.001, min_lr: 1e-5}
augment: {rand_magnitude: 9, erase: 0.25, erase_mode: pixel, mixup: 0.8, cutmix: 1.0, repeats: 3}
