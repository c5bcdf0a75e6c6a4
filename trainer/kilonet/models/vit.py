"""The Vision Transformer (Dosovitskiy et al. 2021), DeiT and DeiT III (Touvron et al. 2021, 2022), as timm has them."""

from functools import partial
from typing import Any

import numpy as np

from kilonet import nn
from kilonet.config.section import Count, Fraction, Positive
from kilonet.errors import InputError
from kilonet.models.blocks import Activation, layer_norm, optional_dropout, small_weights


class LayerScale(nn.Module):
    def __init__(self, width: int, initial: float) -> None:
        self.gamma = nn.Parameter(np.full(width, initial))

    def forward(self, x: nn.Value) -> nn.Value:
        return self.gamma * x


class Block(nn.Module):
    def __init__(
        self,
        attention: nn.Attention,
        mlp_ratio: float,
        activation: Activation,
        layer_scale: float | None = None,
        drop_path: float = 0.0,
    ) -> None:
        width = attention.proj.out_features
        up, down = nn.Linear(width, int(mlp_ratio * width)), nn.Linear(int(mlp_ratio * width), width)
        self.norm1, self.attn = layer_norm(width), attention
        self.norm2 = layer_norm(width)
        self.mlp = nn.Sequential({"fc1": up, "act": nn.make_activation(activation), "fc2": down})
        self.ls1, self.ls2 = (LayerScale(width, layer_scale) if layer_scale else nn.Identity() for _ in range(2))
        self.drop_path1, self.drop_path2 = nn.DropPath(drop_path), nn.DropPath(drop_path)

    def forward(self, x: nn.Value) -> Any:
        x = x + self.drop_path1(self.ls1(self.attn(self.norm1(x))))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))


class VisionTransformer(nn.Module):
    """`img_size` is the size that the position embedding is stored for. At any other it is resampled."""

    def __init__(
        self,
        classes: int,
        embed_dim: Count = 768,
        depth: Count = 12,
        num_heads: Count = 12,
        patch_size: Count = 16,
        img_size: Count = 224,
        mlp_ratio: Positive = 4.0,
        qkv_bias: bool = True,
        qk_norm: bool = False,
        init_values: Positive | None = None,
        no_embed_class: bool = False,
        activation: Activation = "gelu",
        dropout: Fraction = 0.0,
        uniform_drop_path: bool = False,
        stochastic_depth: float = 0.0,
        in_chans: int = 3,
    ) -> None:
        self.grid, self.embeds_class = grid_of(img_size, patch_size), not no_embed_class
        self.patch_embed = nn.Sequential({"proj": nn.Conv2d(in_chans, embed_dim, patch_size, stride=patch_size)})
        self.cls_token = nn.Parameter(np.zeros((1, 1, embed_dim)), weight_decay=False)
        self.pos_embed = nn.Parameter(np.zeros((1, self.embeds_class + self.grid**2, embed_dim)), weight_decay=False)
        self.blocks = nn.Sequential()
        for index in range(depth):
            attention = nn.Attention(embed_dim, num_heads, qkv_bias=qkv_bias, qk_norm=qk_norm, norm_layer=layer_norm)
            share = 1 if uniform_drop_path or depth == 1 else index / (depth - 1)
            self.blocks.append(Block(attention, mlp_ratio, activation, init_values, share * stochastic_depth))
        self.norm, self.head_drop = layer_norm(embed_dim), optional_dropout(dropout)
        self.head = nn.Linear(embed_dim, classes)

        nn.init.normal_(self.cls_token, std=1e-6)
        nn.init.trunc_normal_(self.pos_embed, std=0.02)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                small_weights(module)

    def forward(self, x: nn.Value) -> Any:
        patches = self.patch_embed(x)
        positions = nn.resample_positions(self.pos_embed, self.grid, like=patches, prefix=int(self.embeds_class))
        if self.embeds_class:
            x = nn.prepend_token(nn.to_tokens(patches), self.cls_token) + positions
        else:
            x = nn.prepend_token(nn.to_tokens(patches) + positions, self.cls_token)
        return self.head(self.head_drop(nn.take_token(self.norm(self.blocks(x)), 0)))


def grid_of(img_size: int, patch_size: int) -> int:
    if patch_size > img_size:
        raise InputError(f"patch_size ({patch_size}) must be at most img_size ({img_size})")
    return img_size // patch_size


_TINY = partial(VisionTransformer, embed_dim=192, num_heads=3)
_SMALL = partial(VisionTransformer, embed_dim=384, num_heads=6)
_BASE = partial(VisionTransformer, embed_dim=768, num_heads=12)
_DEIT3: dict[str, Any] = {"init_values": 1e-6, "no_embed_class": True, "uniform_drop_path": True}

VITS = {
    "vit_tiny_patch16_224": _TINY,
    "vit_small_patch16_224": _SMALL,
    "vit_base_patch16_224": _BASE,
    "vit_large_patch16_224": partial(VisionTransformer, embed_dim=1024, depth=24, num_heads=16),
    "vit_small_patch32_224": partial(_SMALL, patch_size=32),
    "vit_base_patch32_224": partial(_BASE, patch_size=32),
    "deit_tiny_patch16_224": _TINY,
    "deit_small_patch16_224": _SMALL,
    "deit_base_patch16_224": _BASE,
    "deit3_small_patch16_224": partial(_SMALL, **_DEIT3),
    "deit3_base_patch16_224": partial(_BASE, **_DEIT3),
}
