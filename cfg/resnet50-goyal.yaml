# ResNet-50 with the large-batch recipe of Goyal et al., at a batch size of 8,192. Published: 76.3% top-1.
# Source: Goyal et al. 2017, "Accurate, Large Minibatch SGD" (arXiv:1706.02677), as third parties describe it.
# Differs: the classifier is initialised as in torchvision, and its bias has no weight decay.
model: resnet50
decoding: torchvision
epochs: 90
batch: 8192
micro_batch: 32
optimizer: {name: sgd, lr: 0.1, base_batch: 256, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: step, warmup_epochs: 5, warmup_start: 0.03125, milestones: [30, 60, 80], factor: 0.1}
