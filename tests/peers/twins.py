"""The models of tests/support/modules.py as a PyTorch user would write them, on N,C,H,W tensors."""

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import Attention
from torch import nn

from kilonet.graph.rng import derive
from tests.support import modules


def on_channels(module, x):
    return module(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Pool(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


class Masked(nn.Module):
    """Dropout or drop path with kilonet's masks, for which a test sets `keys` and `salt`."""

    def __init__(self, probability, by_image=False):
        super().__init__()
        self.probability, self.by_image = probability, by_image

    def forward(self, x):
        if not self.training:
            return x
        bits = derive(derive(self.keys, self.salt)[:, None], np.arange(1 if self.by_image else x.shape[1]))
        kept = torch.from_numpy((bits >> np.uint64(32)) / 2**32 >= self.probability)
        return x * kept.reshape(*kept.shape, *[1] * (x.ndim - 2)) / (1 - self.probability)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.full([width], 1e-6))

    def forward(self, x):
        hidden = self.up(self.norm(self.conv(x).permute(0, 2, 3, 1)))
        return x + (self.gamma * self.down(hidden * torch.sigmoid(1.702 * hidden))).permute(0, 3, 1, 2)


def convnext(classes):
    return nn.Sequential(nn.Conv2d(3, 32, 4, stride=4), Block(32), Pool(), nn.Linear(32, classes))


class Windows(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 12, (3, 5), stride=(1, 2), padding=(1, 3), bias=False), nn.BatchNorm2d(12), nn.SiLU()
        )
        self.branches = nn.ModuleList(
            [
                nn.Conv2d(12, 12, 3, padding=(2, 3), dilation=(2, 3), groups=12),
                nn.Conv2d(12, 12, (2, 4), padding="same", groups=3),
            ]
        )
        self.shared = self.again = nn.Conv2d(12, 12, 1, bias=False)
        self.norms = nn.ModuleDict(
            {"plain": nn.BatchNorm2d(12, eps=1e-3, momentum=0.3, affine=False), "group": nn.GroupNorm(4, 12)}
        )
        self.last_norm, self.drop_path = nn.BatchNorm2d(12), Masked(0.3, by_image=True)
        self.frozen = nn.Conv2d(12, 10, 3, stride=2, padding=2, dilation=2).requires_grad_(False)
        self.pools = nn.Sequential(
            nn.MaxPool2d((2, 3), stride=1, padding=(0, 1)),
            nn.AvgPool2d(2, ceil_mode=True, padding=1, count_include_pad=False),
            nn.Identity(),
            nn.AdaptiveAvgPool2d((2, 3)),
        )
        self.head = nn.Sequential(nn.Flatten(), Masked(0.2), nn.Linear(60, classes))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.norms["group"](self.branches[0](x)) + F.relu(self.norms["plain"](self.shared(x)))
        x = F.gelu(x + self.drop_path(self.last_norm(self.again(self.branches[1](x)))))
        return self.head(self.pools(self.frozen(x)))


class Activations(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 5, 3, stride=3)
        self.activations = nn.ModuleList(getattr(nn, name)() for name in modules.Activations.NAMES.split())
        self.activations.extend([nn.GELU("tanh"), nn.PReLU(5), nn.ELU(0.5), nn.Softplus(2, 3)])
        self.head = nn.Linear(5 * len(self.activations), classes)

    def forward(self, x):
        x = 6 * self.stem(x)
        return self.head(torch.cat([activation(x) for activation in self.activations], 1).mean((2, 3)))


class Formulas(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem, self.gate = nn.Conv2d(3, 14, 3, stride=3), nn.Linear(14, 14)
        self.alpha, self.power = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.linspace(1, 2, 5))
        self.position = nn.Parameter(torch.linspace(-1, 1, 224).reshape(1, 14, 4, 4))
        self.columns, self.ramp = nn.Parameter(torch.ones(4, 1)), nn.Buffer(torch.linspace(0.5, 1, 14))
        self.norm, self.head = nn.LayerNorm(14, bias=False), nn.Linear(14, classes)

    def forward(self, x):
        x = self.stem(x) * self.ramp[:, None, None] + self.position
        x = x * torch.sigmoid(self.gate(x.mean((2, 3))))[..., None, None] * self.columns[:, 0]
        a, b, c = torch.split(x, 5, 1)
        chosen = torch.where((a > b) & ~(b < -1), torch.exp(-(a**2)), torch.tanh(self.alpha * b))
        a = chosen + (a.abs() + 1) ** self.power[:, None, None]
        b = torch.maximum(a, b) - b.clamp(max=0.1) / torch.sqrt(2 + torch.erf(b)) + torch.log(1 + 2**b) * (a >= 1.5)
        squares = (c * c).sum(1, keepdim=True)
        c = F.logsigmoid(c).softmax(1) + x.log_softmax(1)[:, 1:5] * c.mean(1, keepdim=True) - F.silu(c) / (1 + squares)
        x = torch.cat([a, b, c], 1)
        norms = x.norm(dim=(2, 3), keepdim=True)
        return self.head(on_channels(self.norm, x * norms / (norms.mean(1, keepdim=True) + 1e-6)).mean((2, 3)))


class Tokens(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.patches, self.mix = nn.Conv2d(3, 10, 3, stride=3), nn.Conv2d(10, 10, 3, padding=1)
        self.token, self.positions = nn.Parameter(torch.zeros(1, 1, 10)), nn.Parameter(torch.randn(1, 16, 10) / 2)
        self.attention = Attention(10, **modules.ATTENTION, norm_layer=nn.LayerNorm)
        self.norm, self.inner, self.head = nn.LayerNorm(10), nn.Linear(10, 10), nn.Linear(10, classes)

    def forward(self, x):
        patches = self.patches(x)
        x = self.mix(patches.tanh()).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        # As timm's resample_abs_pos_embed, which would round to float32.
        grid = self.positions[:, 1:].reshape(1, 3, 5, -1).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, patches.shape[2:], mode="bicubic", antialias=True)
        x = self.norm(x + torch.cat([self.positions[:, :1], grid.flatten(2).transpose(1, 2)], 1))
        x = x + self.attention(x)
        x = x * F.gelu(self.inner(x)).mean(1, keepdim=True)
        return self.head(x[:, 0] + x[:, -2])


TWINS = {"convnext": convnext, "windows": Windows, "activations": Activations, "formulas": Formulas, "tokens": Tokens}
