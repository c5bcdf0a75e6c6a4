# ResNet-50 with LARS, as in NVIDIA's entry in MLPerf Training v3.0. Published: 76.0% top-1 at epoch 35.
# Source: mlcommons/training_results_v3.0, NVIDIA's MXNet ResNet on 8 GPUs.
# Differs: LARS is timm's version, which applies the learning rate after the momentum. The crops, normalisation and
# initial weights are kilonet's defaults. Training runs for all 37 epochs.
model: resnet50
decoding: torchvision
epochs: 37
batch: 3200
micro_batch: 400
label_smoothing: 0.1
optimizer: {name: lars, lr: 11, lr_scaling: linear, momentum: 0.9, weight_decay: 5e-5, trust: 0.001}
schedule: {name: polynomial, power: 2, warmup_epochs: 2}
