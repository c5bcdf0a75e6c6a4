"""Models that together use all of kilonet.nn. tests/peers/twins.py has their twins in PyTorch.

This is also a model's file: `model_args.kind` chooses one. They take images of 12 pixels.
"""

import numpy as np

from kilonet import nn

SIZE = 12
ATTENTION = {"num_heads": 2, "attn_head_dim": 8, "qkv_bias": True, "qk_norm": True, "scale_norm": True, "gated": True}


def quick_gelu(x):
    return x * nn.sigmoid(1.702 * x)


class Block(nn.Module):
    """ConvNeXt's."""

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(np.full(width, 1e-6))

    def forward(self, x):
        return x + self.gamma * self.down(quick_gelu(self.up(self.norm(self.conv(x)))))


def convnext(classes):
    return nn.Sequential(nn.Conv2d(3, 32, 4, stride=4), Block(32), nn.GlobalAvgPool(), nn.Linear(32, classes))


class Windows(nn.Module):
    """Every argument of the convolutions, pools and norms, with shared, frozen and random modules."""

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
        self.last_norm, self.drop_path = nn.BatchNorm2d(12), nn.DropPath(0.3)
        self.frozen = nn.Conv2d(12, 10, 3, stride=2, padding=2, dilation=2).requires_grad_(False)
        self.pools = nn.Sequential(
            nn.MaxPool2d((2, 3), stride=1, padding=(0, 1)),
            nn.AvgPool2d(2, ceil_mode=True, padding=1, count_include_pad=False),
            nn.Identity(),
            nn.AdaptiveAvgPool2d((2, 3)),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(60, classes))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.norms["group"](self.branches[0](x)) + nn.relu(self.norms["plain"](self.shared(x)))
        x = nn.gelu(x + self.drop_path(self.last_norm(self.again(self.branches[1](x)))))
        return self.head(self.pools(self.frozen(x)))


class Activations(nn.Module):
    NAMES = "ReLU ReLU6 LeakyReLU PReLU GELU SiLU Mish ELU SELU Softplus Sigmoid Tanh Hardtanh Hardsigmoid Hardswish"

    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 5, 3, stride=3)
        self.activations = nn.ModuleList(getattr(nn, name)() for name in self.NAMES.split())
        self.activations.extend([nn.make_activation("gelu_tanh"), nn.PReLU(5), nn.ELU(0.5), nn.Softplus(2, 3)])
        self.head = nn.Linear(5 * len(self.activations), classes)

    def forward(self, x):
        x = 6 * self.stem(x)
        return self.head(nn.mean(nn.concat([activation(x) for activation in self.activations]), dim=(1, 2)))


class Formulas(nn.Module):
    """Every operator and function, over parameters of every rank."""

    def __init__(self, classes):
        super().__init__()
        self.stem, self.pool, self.gate = nn.Conv2d(3, 14, 3, stride=3), nn.GlobalAvgPool(), nn.Linear(14, 14)
        self.alpha, self.power = nn.Parameter(0.7), nn.Parameter(np.linspace(1, 2, 5), weight_decay=True)
        self.position = nn.Parameter(np.linspace(-1, 1, 224).reshape(1, 14, 4, 4), channels_first=True)
        self.columns, self.ramp = nn.Parameter(np.ones((4, 1))), nn.Buffer(np.linspace(0.5, 1, 14))
        self.norm, self.head = nn.LayerNorm(14, bias=False), nn.Linear(14, classes)

    def forward(self, x):
        x = self.stem(x) * self.ramp + self.position
        x = x * nn.sigmoid(self.gate(self.pool(x))) * self.columns
        a, b, c = nn.split(x, 5)
        a = nn.where((a > b) & ~(b < -1), nn.exp(-(a**2)), nn.tanh(self.alpha * b)) + (nn.abs(a) + 1) ** self.power
        b = nn.maximum(a, b) - nn.minimum(b, 0.1) / nn.sqrt(2 + nn.erf(b)) + nn.log(1 + 2**b) * (a >= 1.5)
        c = nn.softmax(nn.logsigmoid(c)) + nn.log_softmax(x)[..., 1:5] * nn.mean(c) - nn.silu(c) / (1 + nn.sum(c * c))
        x = nn.concat([a, b, c])
        norms = nn.pixel_norm(x)
        return self.head(self.pool(self.norm(x * norms / (norms.mean() + 1e-6))))


class Tokens(nn.Module):
    """The position embedding is for 3 x 5 patches, and so is resampled."""

    def __init__(self, classes):
        super().__init__()
        self.patches, self.mix = nn.Conv2d(3, 10, 3, stride=3), nn.Conv2d(10, 10, 3, padding=1)
        self.token, self.positions = nn.Parameter(np.zeros((1, 1, 10))), nn.Parameter(np.zeros((1, 16, 10)))
        nn.init.trunc_normal_(self.positions, std=0.5)
        self.attention = nn.Attention(10, **ATTENTION, norm_layer=nn.LayerNorm)
        self.norm, self.inner, self.head = nn.LayerNorm(10), nn.Linear(10, 10), nn.Linear(10, classes)

    def forward(self, x):
        patches = self.patches(x)
        pixels = nn.to_pixels(nn.tanh(nn.to_tokens(patches)), like=patches)
        x = nn.prepend_token(nn.to_tokens(self.mix(pixels)), self.token)
        x = self.norm(x + nn.resample_positions(self.positions, (3, 5), like=patches, prefix=1))
        x = x + self.attention(x)
        x = x * nn.mean(nn.gelu(self.inner(x)), dim=(1, 2))
        return self.head(nn.take_token(x, 0) + nn.take_token(x, -2))


MODELS = {"convnext": convnext, "windows": Windows, "activations": Activations, "formulas": Formulas, "tokens": Tokens}


def model(classes, kind):
    return MODELS[kind](classes)
