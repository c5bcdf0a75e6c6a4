# DeiT-Ti, without distillation. Published: 72.2% top-1.
# Source: the same as for deit-small.
# Differs: in the ways that deit-small lists.
extends: deit-small
model: deit_tiny_patch16_224
