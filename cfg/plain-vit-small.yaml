# The plain ViT-S/16 of Beyer et al. 2022 (arXiv:2205.01580), in 90 epochs. Published: 76.5% top-1.
# Source: google-research/big_vision, configs/vit_s16_i1k.py. Its weight decay of 1e-4 is not multiplied by the peak
# learning rate, so it is AdamW's 0.1. Its 10,000 updates of warm-up are 8 epochs.
# Differs: it trains on the whole split instead of 99% of it. RandAugment has timm's operations and scales, not
# big_vision's. Pillow crops and resizes, with anti-aliasing. Adam's first moment is float32, not bf16. Mixup draws its
# weight for each micro-batch.
model: plain_vit_small_patch16_224
decoding: torchvision
val_resize: 256
interpolation: bilinear
mean: 0.5
std: 0.5
epochs: 90
batch: 1024
micro_batch: 256
optimizer: {name: adamw, lr: 1e-3, lr_scaling: linear, weight_decay: 0.1, clip_norm: 1}
schedule: {name: cosine, warmup_epochs: 8}
augment: {crop_scale: [0.05, 1.0], rand_magnitude: 10, rand_deviation: 0, rand_probability: 1, mixup: 0.2}
