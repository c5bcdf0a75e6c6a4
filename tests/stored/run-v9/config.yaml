format_version: 4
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
image_size: 12
image_width: null
channels: 3
start_size: null
val_size: null
val_resize: null
val_flip: false
interpolation: bilinear
decoding: viewer
mean:
- 0.485
- 0.456
- 0.406
std:
- 0.229
- 0.224
- 0.225
holdout: 0.0
sampling: shuffle
epochs: 3
max_batches: null
batch: 12
micro_batch: 6
seed: 0
label_smoothing: 0.0
multi_label: false
loss: /datasets/project/mine.py:focal
class_weights:
  red: 2.0
distill:
  teacher: /datasets/project/teacher
  which: latest
  weight: 0.3
  temperature: 2.0
stochastic_depth: 0.0
blurpool: false
zero_init: true
ema_decay: 0.0
fit_classifier: false
freeze: null
freeze_statistics: false
statistics_momentum: 0.1
optimizer:
  name: sgd
  lr: 0.1
  base_batch: null
  lr_scaling: null
  weight_decay: 0.0001
  decay_all: false
  clip_norm: null
  layer_decay: null
  momentum: 0.9
  nesterov: false
schedule:
  name: cosine
  warmup_epochs: 0.0
  min_lr: 0.0
augment:
  name: resized_crop
  flip: true
  vflip: true
  rotate: 10.0
  custom: /datasets/project/mine.py:darken
  rand_magnitude: 0.0
  trivial: false
  color_jitter:
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  lighting: 0.0
  erase: 0.0
  mixup: 0.5
  cutmix: 0.0
  mix_probability: 1.0
  repeats: 1
  crop_scale:
  - 0.08
  - 1.0
  crop_ratio:
  - 0.75
  - 1.3333333333333333
  reduced_decoding: true
precision: auto
reduce: exact
gradient_bits: 40
fusion:
  activations: true
  masks: true
  backward_sums: true
  pooling: true
  shortcuts: true
  prologues: true
  statistics: true
  stem: true
  tokens: true
  residuals: true
  epilogues: true
  biases: true
max_bad_share: 0.01
log_every: 1
validate_every: 1
checkpoint_every: null
checkpoint_minutes: 10.0
keep_checkpoints: 3
callbacks:
- /datasets/project/mine.py:Stop
track:
- mlflow
