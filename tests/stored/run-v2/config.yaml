model:
- type: convolutional
  filters: 8
  size: 3
  padding: same
  batch_norm: true
  activation: leaky
- type: maxpool
  size: 2
- type: dropout
  probability: 0.2
- type: convolutional
  filters: 16
  size: 3
  stride: 2
  activation: relu
- type: avgpool
- type: connected
  outputs: classes
image_size: 16
val_resize: null
epochs: 3
batch: 12
micro_batch: 3
seed: 0
label_smoothing: 0.1
optimizer:
  name: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0005
schedule:
  name: cosine
  warmup_epochs: 0.5
  milestones:
  - 30.0
  - 60.0
  - 80.0
  factor: 0.1
  power: 2.0
augment:
  crop_scale:
  - 0.08
  - 1.0
  crop_ratio:
  - 0.75
  - 1.3333333333333333
  flip: true
precision: auto
reduce: exact
log_every: 1
checkpoint_every: null
checkpoint_minutes: 10.0
keep_checkpoints: 3
