# A small residual network that learns Imagenette from scratch in about a quarter of an hour on two CPU cores.
# The settings were tuned on held-out training images (holdout=0.15). docs/performance.md gives the measured accuracy.
model:
  - &conv {type: convolutional, filters: 32, size: 3, stride: 2, padding: same, batch_norm: true, activation: relu}
  - &same {<<: *conv, filters: 64, stride: 1}
  - &pool {type: maxpool, size: 2}
  - *same
  - *same
  - &add {type: shortcut, from: -3}
  - {<<: *same, filters: 128}
  - *pool
  - &wide {<<: *same, filters: 192}
  - *pool
  - *wide
  - *wide
  - *add
  - {type: avgpool}
  - {type: connected, outputs: classes}
start_size: 48
image_size: 80
grow_epochs: [7, 22]
grow_step: 16
val_size: 80
val_resize: 84
val_flip: true
epochs: 24
batch: 64
micro_batch: 32
label_smoothing: 0.1
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 1e-3}
schedule: {name: triangular, warmup_epochs: 3}
augment: {crop_scale: [0.35, 1.0], flip: true}
log_every: 50
validate_every: 4
