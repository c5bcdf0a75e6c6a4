# The small network that `kilonet demo` trains on generated images of shapes.
model:
  - {type: convolutional, filters: 16, size: 3, padding: same, batch_norm: true, activation: leaky}
  - {type: maxpool, size: 2}
  - {type: convolutional, filters: 32, size: 3, padding: same, batch_norm: true, activation: leaky}
  - {type: maxpool, size: 2}
  - {type: convolutional, filters: 64, size: 3, padding: same, batch_norm: true, activation: leaky}
  - {type: convolutional, filters: 64, size: 3, padding: same, batch_norm: true, activation: leaky}
  - {type: avgpool}
  - {type: connected, outputs: classes}
  - {type: softmax}
image_size: 32
val_resize: 32
epochs: 6
batch: 64
micro_batch: 32
label_smoothing: 0.1
optimizer: {name: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: cosine, warmup_epochs: 1}
augment: {crop_scale: [0.8, 1.0], crop_ratio: [0.9, 1.1], flip: true}
log_every: 50
