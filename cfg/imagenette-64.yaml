# ResNet-18 on Imagenette at 64 px. It trains in a few minutes on two CPU cores.
model: resnet18
image_size: 64
epochs: 5
batch: 64
micro_batch: 32
seed: 0
label_smoothing: 0.1
optimizer: {name: sgd, lr: 0.05, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: cosine, warmup_epochs: 1}
augment: {crop_scale: [0.35, 1.0], flip: true}
