# ResNet-50 with LARS, as in NVIDIA's entry in MLPerf Training v3.0. Published: 75.9% top-1, MLPerf's target.
# Source: mlcommons/training_results_v3.0, NVIDIA's MXNet ResNet on 8 GPUs. Its LARS equals timm's.
# Differs: the crops, the normalisation and the weights' initial distributions are kilonet's defaults. Training runs for
# all 37 epochs, where the source stops at the target, after about 35.
model: resnet50
decoding: torchvision
epochs: 37
batch: 3200
micro_batch: 400
label_smoothing: 0.1
zero_init: false
optimizer: {name: lars, lr: 11, lr_scaling: linear, momentum: 0.9, weight_decay: 5e-5, trust: 0.001}
schedule: {name: polynomial, power: 2, warmup_epochs: 2}
