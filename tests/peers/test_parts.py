"""The layers, crops and schedules that the whole networks do not reach, against PyTorch's."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torch import nn
from torchvision import transforms

from kilonet import layers as L
from kilonet.config.recipe import Recipe
from kilonet.graph.rng import uniforms
from kilonet.images.transforms import CentreCrop, RandomCrop
from tests.support.networks import random_batch, replica_of

PAIRS = {
    "groups": (L.Convolution(filters=4, size=3, stride=2, padding=2, groups=2), nn.Conv2d(6, 4, 3, 2, 2, groups=2)),
    "lrn": (L.LocalResponseNorm(size=5, alpha=0.1, kappa=2), nn.LocalResponseNorm(5, alpha=0.5, k=2)),
    "max pool ceil": (L.MaxPool(size=3, stride=3, padding=1, ceil=True), nn.MaxPool2d(3, 3, 1, ceil_mode=True)),
    "average pool": (L.AvgPool(size=3, stride=2, padding=1), nn.AvgPool2d(3, 2, 1)),
    "adaptive average pool": (L.AvgPool(output_size=4), nn.AdaptiveAvgPool2d(4)),
}


@pytest.mark.parametrize("size", [8, 9, 10])
@pytest.mark.parametrize("pair", PAIRS)
def test_layer(pair, size):
    ours, theirs = PAIRS[pair]
    replica = replica_of([L.Convolution(filters=6), ours, L.Connected(outputs="classes"), L.SquaredError()], size=size)
    weights = {name.removeprefix("layers."): torch.from_numpy(values) for name, values in replica.weights().items()}
    peer = nn.Sequential(nn.Conv2d(3, 6, 1), theirs, nn.Linear(weights["2.weight"].shape[1], 7)).double()
    peer.load_state_dict(weights)
    images, labels, _ = random_batch(3, size)
    expected = peer[2](peer[:2](torch.from_numpy(images).permute(0, 3, 1, 2)).flatten(1))
    np.testing.assert_allclose(replica.infer(images, labels).scores, expected.detach().numpy(), atol=1e-10)


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (96, 96), (500, 33)])
def test_the_validation_crop(size):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(picture))
    assert abs(CentreCrop(224, 256)(picture).astype(int) - np.asarray(expected)).max() <= (max(size) > 8 * min(size))


@pytest.mark.parametrize("size", [(500, 375), (60, 500)])
def test_random_boxes_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    crop, picture = RandomCrop(224, (0.08, 1.0), (3 / 4, 4 / 3), True), Image.new("RGB", size)
    theirs = np.array([transforms.RandomResizedCrop.get_params(picture, crop.scale, crop.ratio) for _ in range(3000)])
    left, top, right, bottom = np.array([crop.box(*size, uniforms(key, 22)) for key in range(3000)]).T
    for ours, expected in zip((top, left, bottom - top, right - left), theirs.T, strict=True):
        assert ks_2samp(ours, expected).pvalue > 1e-3


@pytest.mark.parametrize(
    ("schedule", "scheduler", "options"),
    [
        ({"name": "cosine"}, "CosineAnnealingLR", {"T_max": 40}),
        ({"name": "polynomial", "power": 4}, "PolynomialLR", {"total_iters": 40, "power": 4}),
        ({"name": "step", "milestones": [3, 7]}, "MultiStepLR", {"milestones": [12, 28]}),
    ],
)
def test_schedule(schedule, scheduler, options):
    recipe, sgd = Recipe(model="test", epochs=10, schedule=schedule), torch.optim.SGD([torch.zeros(1)], lr=0.1)
    peer = getattr(torch.optim.lr_scheduler, scheduler)(sgd, **options)
    for step in range(1, 41):
        assert recipe.learning_rate(4, step) == pytest.approx(peer.get_last_lr()[0])
        sgd.step()
        peer.step()
