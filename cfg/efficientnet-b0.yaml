# EfficientNet-B0 with timm's RandAugment recipe. Published: 77.7% top-1, 95.3% top-5.
# Source: timm, hfdocs/source/training_script.mdx, on 2 GPUs. That command leaves the warm-up and the label smoothing to
# train.py, whose defaults were then 3 epochs and 0.1.
# Differs: RandAugment is the variant whose operations all get stronger with the magnitude (inc1). Training always
# resizes with the bicubic filter. The learning rate drops at the very update, not at the start of the next epoch.
# Erasing's noise is clipped to the range of 8-bit pixels. The EMA starts when the warm-up ends. A GPU computes in bf16.
model: efficientnet_b0
model_args: {dropout: 0.2}
decoding: torchvision
val_resize: 256
interpolation: bicubic
epochs: 450
batch: 768
micro_batch: 384
label_smoothing: 0.1
stochastic_depth: 0.2
ema_decay: 0.9999
optimizer: {name: rmsproptf, lr: 0.048, lr_scaling: linear, epsilon: 1e-3, weight_decay: 1e-5}
schedule: {name: exponential, warmup_epochs: 3, decay_epochs: 2.4, decay_rate: 0.97}
augment: {rand_magnitude: 9, erase: 0.2, erase_mode: pixel}
