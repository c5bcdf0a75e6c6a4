"""The plain ViT (Beyer et al. 2022), with big_vision's initial distributions and timm's style of tensor names."""

import math
from typing import Any

import numpy as np

from kilonet import nn
from kilonet.config.section import Count, Positive
from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.models.blocks import layer_norm, without_initial_bias
from kilonet.models.vit import Block, grid_of

# The standard deviation of a standard normal distribution that is cut at ±2.
_TRUNCATED_STD = 0.8796256610342398


class PlainViT(nn.Module):
    """It has fixed positions and no class token, and averages its tokens."""

    def __init__(
        self,
        classes: int,
        embed_dim: Count = 384,
        depth: Count = 12,
        num_heads: Count = 6,
        patch_size: Count = 16,
        img_size: Count = 224,
        mlp_ratio: Positive = 4.0,
        in_chans: int = 3,
    ) -> None:
        self.grid = grid_of(img_size, patch_size)
        projection = nn.Conv2d(in_chans, embed_dim, patch_size, stride=patch_size)
        self.patch_embed = nn.Sequential({"proj": _lecun_normal(projection)})
        self.pos_embed = nn.Buffer(_sine_cosine_positions(self.grid, embed_dim))
        self.blocks = nn.Sequential(*(_block(embed_dim, num_heads, mlp_ratio) for _ in range(depth)))
        self.norm, self.pool = layer_norm(embed_dim), nn.GlobalAvgPool()
        self.pre_logits = nn.Sequential({"fc": _lecun_normal(nn.Linear(embed_dim, embed_dim)), "act": nn.Tanh()})
        self.head = nn.Linear(embed_dim, classes)
        nn.init.zeros_(self.head.weight)
        without_initial_bias(self.head)

    def forward(self, x: nn.Value) -> Any:
        patches = self.patch_embed(x)
        x = nn.to_tokens(patches) + nn.resample_positions(self.pos_embed, self.grid, like=patches)
        return self.head(self.pre_logits(self.pool(self.norm(self.blocks(x)))))


def _sine_cosine_positions(grid: int, width: int) -> HostArray:
    """A quarter of the channels each for the sines and cosines of the column, and then of the row."""
    if width % 4:
        raise InputError(f"embed_dim ({width}) must be a multiple of 4, for the sines and cosines of two axes")
    frequencies = 10_000 ** -np.linspace(0, 1, width // 4)
    rows, columns = np.divmod(np.arange(grid * grid)[:, None], grid)
    return np.hstack([wave(axis * frequencies) for axis in (columns, rows) for wave in (np.sin, np.cos)])[None]


def _block(width: int, heads: int, mlp_ratio: float) -> nn.Module:
    block = Block(nn.Attention(width, heads, qkv_bias=True), mlp_ratio, "gelu_tanh")
    for layer in (block.attn.qkv, block.attn.proj):
        # Xavier's bound for a square matrix, as queries, keys and values are three layers in big_vision.
        nn.init.uniform_(layer.weight, -math.sqrt(3 / width), math.sqrt(3 / width))
        without_initial_bias(layer)
    for layer in (block.mlp[0], block.mlp[-1]):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.normal_(layer.bias, std=1e-6)
    return block


def _lecun_normal(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    std = math.prod(layer.weight.shape[1:]) ** -0.5 / _TRUNCATED_STD
    nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    return without_initial_bias(layer)
