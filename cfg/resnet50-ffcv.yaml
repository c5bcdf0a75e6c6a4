# ResNet-50 with FFCV's 32-epoch recipe. Published: 76.6% top-1.
# Source: libffcv/ffcv-imagenet, rn50_configs/rn50_32_epochs.yaml and train_imagenet.py, on 8 GPUs.
# Differs: test-time flipping averages probabilities instead of logits. No bias or batch norm has weight decay, whereas
# FFCV decays the classifier's bias and the batch norms of the downsampling shortcuts. The images are the original
# files, resized by Pillow.
model: resnet50
decoding: torchvision
blurpool: true
zero_init: false
start_size: 160
image_size: 192
grow_epochs: [23, 27]
val_size: 256
val_flip: true
epochs: 32
batch: 4096
micro_batch: 512
label_smoothing: 0.1
optimizer: {name: sgd, lr: 1.7, base_batch: 4096, momentum: 0.9, weight_decay: 1e-4}
schedule: {name: triangular, warmup_epochs: 2, warmup_start: 1e-4}
