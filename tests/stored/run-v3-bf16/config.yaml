model:
- type: convolutional
  filters: 8
  size: 3
  stride: 2
  batch_norm: true
  activation: relu
- type: avgpool
- type: connected
  outputs: classes
- type: softmax
image_size: 16
image_width: null
channels: 3
start_size: null
grow_epochs: null
grow_step: 32
val_size: null
val_resize: 18
val_flip: false
interpolation: bilinear
mean:
- 0.485
- 0.456
- 0.406
std:
- 0.229
- 0.224
- 0.225
holdout: 0.0
epochs: 3
max_batches: null
batch: 12
micro_batch: 6
seed: 0
label_smoothing: 0.0
loss: model
bce_threshold: null
stochastic_depth: 0.0
blurpool: false
zero_init: true
ema_decay: 0.0
freeze: null
statistics_momentum: 0.1
optimizer:
  name: sgd
  lr: 0.1
  base_batch: null
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0001
  decay_all: false
  clip_norm: null
  trust: 0.001
  betas:
  - 0.9
  - 0.999
  epsilon: null
schedule:
  name: cosine
  warmup_epochs: 0.0
  warmup_start: null
  milestones:
  - 30.0
  - 60.0
  - 80.0
  factor: 0.1
  power: 2.0
  policy: constant
  burn_in: 0
  step: 1
  scale: 1.0
  steps: []
  scales: []
  gamma: 1.0
  cycle: null
  cycle_factor: 2
  min_lr: 1.0e-05
augment:
  name: resized_crop
  crop_scale:
  - 0.08
  - 1.0
  crop_ratio:
  - 0.75
  - 1.3333333333333333
  flip: true
  reduced_decoding: true
  min_crop: null
  max_crop: null
  angle: 0.0
  aspect: 1.0
  hue: 0.0
  saturation: 1.0
  exposure: 1.0
  rand_magnitude: 0.0
  rand_operations: 2
  rand_deviation: 0.5
  trivial: false
  color_jitter:
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  erase: 0.0
  mixup: 0.0
  cutmix: 0.0
  mix_probability: 1.0
  repeats: 1
precision: bf16
reduce: exact
fusion:
  activations: true
  masks: true
  backward_sums: true
  pooling: true
  shortcuts: true
  prologues: true
  statistics: true
  stem: true
max_bad_share: 0.01
log_every: 1
validate_every: 1
checkpoint_every: null
checkpoint_minutes: 10.0
keep_checkpoints: 3
