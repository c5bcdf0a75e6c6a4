# DeiT-B, without distillation. Published: 81.8% top-1.
# Source: the same as for deit-small.
# Differs: in the ways that deit-small lists.
extends: deit-small
model: deit_base_patch16_224
micro_batch: 128
