"""Layer norm, group norm, softmax and position embeddings against PyTorch's and timm's: scores and gradients."""

import numpy as np
import pytest
import torch
from timm.layers import resample_abs_pos_embed

from kilonet import nn
from tests.support.networks import random_batch, relative_error, replica_of

WIDTH, CLASSES = 12, 7


class Net(nn.Module):
    """Puts `middle` between a convolution, whose output is not square, and a classifier of all its values."""

    def __init__(self, middle, values):
        super().__init__()
        self.stem, self.middle, self.head = nn.Conv2d(3, WIDTH, (3, 2)), middle, nn.Linear(values, CLASSES)
        self.flatten = nn.Flatten()

    def forward(self, x):
        return self.head(self.flatten(nn.tanh(self.middle(self.stem(x)))))


class Twin(torch.nn.Module):
    def __init__(self, middle, values, is_channels_last):
        super().__init__()
        self.stem, self.middle, self.head = torch.nn.Conv2d(3, WIDTH, (3, 2)), middle, torch.nn.Linear(values, CLASSES)
        self.is_channels_last = is_channels_last

    def forward(self, x):
        x = self.stem(x)
        x = self.middle(x.movedim(1, -1)).movedim(-1, 1) if self.is_channels_last else self.middle(x)
        return self.head(x.tanh().flatten(1))


def check(ours, theirs, *, is_channels_last=True, size=8, prefix=0, tolerance=1e-9):
    values = (prefix + (size - 2) * (size - 1)) * WIDTH
    replica = replica_of(Net(ours, values), size=size, reduce="fp32")
    twin = Twin(theirs, values, is_channels_last).double()
    twin.load_state_dict({name: torch.from_numpy(weight) for name, weight in replica.weights().items()})
    images, labels, keys = random_batch(3, size)
    logits = twin(torch.from_numpy(images).permute(0, 3, 1, 2))
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    assert relative_error(replica.infer(images, labels).scores, logits.softmax(1).detach().numpy()) < tolerance
    replica.accumulate(images, labels, keys, 3)
    gradients = replica.gradients()
    for name, parameter in twin.named_parameters():
        expected = parameter.grad.numpy()
        np.testing.assert_allclose(gradients[name], expected, 0, tolerance * max(abs(expected).max(), 1e-3), name)


@pytest.mark.parametrize("options", [{}, {"eps": 0.1}, {"bias": False}, {"elementwise_affine": False}])
def test_layer_norm(options):
    check(nn.LayerNorm(WIDTH, **options), torch.nn.LayerNorm(WIDTH, **options))


@pytest.mark.parametrize("groups", [1, 4, WIDTH])
@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "affine": False}])
def test_group_norm(groups, options):
    check(nn.GroupNorm(groups, WIDTH, **options), torch.nn.GroupNorm(groups, WIDTH, **options), is_channels_last=False)


class MaskedSoftmax(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_masked = nn.Buffer(np.arange(WIDTH) % 3 == 0)

    def forward(self, x):
        return nn.softmax(nn.where(self.is_masked > 0.5, -np.inf, x))


class TwinMaskedSoftmax(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("is_masked", torch.zeros(WIDTH))

    def forward(self, x):
        return x.masked_fill(self.is_masked > 0.5, -np.inf).softmax(-1)


def test_softmax():
    check(nn.softmax, torch.nn.Softmax(-1))
    check(nn.log_softmax, torch.nn.LogSoftmax(-1))
    check(MaskedSoftmax(), TwinMaskedSoftmax())


class Positions(nn.Module):
    def __init__(self, grid, prefix):
        super().__init__()
        self.grid, self.prefix = grid, prefix
        self.pos_embed = nn.init.normal_(nn.Parameter(np.zeros((1, prefix + grid[0] * grid[1], WIDTH))))
        self.tokens = nn.Parameter(np.ones((1, prefix, WIDTH))) if prefix else None

    def forward(self, x):
        positions = nn.resample_positions(self.pos_embed, self.grid, x, self.prefix)
        if self.prefix:
            return nn.prepend_token(nn.to_tokens(x), self.tokens) + positions
        return nn.to_pixels(nn.to_tokens(x) + positions, x)


class TwinPositions(torch.nn.Module):
    def __init__(self, grid, prefix):
        super().__init__()
        self.grid, self.prefix = grid, prefix
        self.pos_embed = torch.nn.Parameter(torch.zeros(1, prefix + grid[0] * grid[1], WIDTH))
        self.tokens = torch.nn.Parameter(torch.zeros(1, prefix, WIDTH)) if prefix else None

    def forward(self, x):
        positions = resample_abs_pos_embed(self.pos_embed, x.shape[1:3], self.grid, self.prefix)
        if self.prefix:
            return torch.cat([self.tokens.expand(len(x), -1, -1), x.flatten(1, 2)], 1) + positions
        return (x.flatten(1, 2) + positions).reshape(x.shape)


@pytest.mark.parametrize(
    ("grid", "prefix"), [((14, 14), 1), ((3, 3), 1), ((6, 7), 1), ((7, 6), 0), ((1, 37), 2), ((6, 2), 0)]
)
def test_position_embeddings(grid, prefix):
    """timm resamples in float32."""
    check(Positions(grid, prefix), TwinPositions(grid, prefix), prefix=prefix, tolerance=1e-5)
