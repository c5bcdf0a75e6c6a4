# RegNetY-800MF. Published: 76.3% top-1.
# Source: facebookresearch/pycls, MODEL_ZOO.md and configs/dds_baselines/, on 8 GPUs.
# Differs: batch norm's statistics are running averages, where the source computes them again on 8,192 images after each
# epoch. The learning rate changes at every update, and its cosine starts after the warm-up. Pillow resizes, with
# anti-aliasing, and lighting is rounded to 8 bits. A GPU computes in bf16.
model: regnety_008
decoding: torchvision
val_resize: 256
interpolation: bilinear
epochs: 100
batch: 1024
micro_batch: 128
zero_init: false
optimizer: {name: sgd, lr: 0.8, lr_scaling: linear, nesterov: true, weight_decay: 5e-5, decay_all: true}
schedule: {name: cosine, warmup_epochs: 5, warmup_start: 0.1}
augment: {lighting: 0.1}
