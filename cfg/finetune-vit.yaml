# Fine-tunes a pretrained Vision Transformer on your own data set. It is finetune with layer-wise learning-rate decay
# and drop path, which also suit a ConvNeXt.
#   kilonet train finetune-vit --init hf:timm/deit_tiny_patch16_224.fb_in1k --data photos --out runs/photos
# Source: facebookresearch/mae, FINETUNE.md, for ViT-B's layer decay, weight decay and drop path.
# Differs: the source trains for 100 epochs on ImageNet, at a batch size of 1,024 and with DeiT's augmentation. This has
# finetune's length, batch size, fitted classifier and mild crops, which are meant for small data sets.
extends: finetune
model: deit_tiny_patch16_224
stochastic_depth: 0.1
optimizer: {lr: 1e-4, weight_decay: 0.05, layer_decay: 0.65}
