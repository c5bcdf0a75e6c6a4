# Darknet Reference with Darknet's own recipe. Published: 61.1% top-1, 83.0% top-5.
# Source: pjreddie/darknet, cfg/darknet.cfg with the batch size that it gives for training.
# Differs: in the ways that docs/darknet.md lists. Also, batch norm computes its statistics over 32 images instead of
# 128, so that a batch can be divided among four ranks.
model: darknet
decoding: torchvision
image_size: 256
interpolation: darknet
mean: [0, 0, 0]
std: [1, 1, 1]
max_batches: 800000
batch: 128
micro_batch: 32
statistics_momentum: darknet
optimizer: {name: sgd, lr: 0.1, lr_scaling: linear, momentum: 0.9, weight_decay: 5e-4}
schedule: {name: darknet, policy: poly, power: 4, burn_in: 1000}
augment: {name: darknet, min_crop: 128, max_crop: 448, angle: 7, aspect: 0.75, hue: 0.1, saturation: 0.75, exposure: 0.75}
