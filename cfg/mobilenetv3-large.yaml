# MobileNetV3-Large with timm's RandAugment recipe. Published: 75.8% top-1, 92.5% top-5.
# Source: the same as for efficientnet-b0.
# Differs: in the ways that efficientnet-b0 lists. Also, the source adds noise to the learning rate from 42% to 90% of
# the run, and this does not.
extends: efficientnet-b0
model: mobilenetv3_large_100
model_args: {dropout: 0.2}
epochs: 600
batch: 1024
micro_batch: 512
optimizer: {lr: 0.064}
schedule: {decay_rate: 0.973}
