# ResNet-50 with timm's A1 procedure. Published: 80.4% top-1, 94.6% top-5.
# Source: Wightman et al. 2021, "ResNet strikes back" (arXiv:2110.00476). The settings were taken from mmpretrain's
# configs and third parties' timm commands, and the accuracy from the model card of timm/resnet50.a1_in1k.
# Differs: the learning rate changes at every update, and starts and ends at zero. Training always resizes with the
# bicubic filter. Mixup and cutmix pair each image with its neighbour, where timm reverses the batch. The source ran
# with 512 images a GPU, so its batch norm saw twice as many as here.
model: resnet50
decoding: torchvision
val_resize: 235
interpolation: bicubic
epochs: 600
batch: 2048
micro_batch: 256
loss: bce
bce_threshold: 0.2
label_smoothing: 0.1
stochastic_depth: 0.05
optimizer: {name: lamb, lr: 5e-3, lr_scaling: sqrt, weight_decay: 0.01, clip_norm: 1}
schedule: {name: cosine, warmup_epochs: 5}
augment: {rand_magnitude: 7, mixup: 0.2, cutmix: 1.0, repeats: 3}
