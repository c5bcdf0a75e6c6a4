# ConvNeXt-Atto on Imagenette at 64 px, from scratch. timm can follow every setting, and benchmarks/from_scratch.py
# compares the two.
model: convnext_atto
image_size: 64
val_resize: 73
interpolation: bilinear
epochs: 30
batch: 256
micro_batch: 256
label_smoothing: 0.1
stochastic_depth: 0.1
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_epochs: 5}
augment: {crop_scale: [0.35, 1.0]}
