"""How layer decay divides networks that timm does not have. tests/peers has those that it does."""

import numpy as np
import pytest

from kilonet import InputError, nn
from kilonet.config.recipe import Recipe
from kilonet.errors import RecipeUse
from kilonet.models.lookup import load_blueprint
from kilonet.network.layer_decay import parameter_depths
from tests.support.networks import RECIPE_LAYERS, network_of, random_batch, replica_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.gamma = (
            nn.Linear(4, 4, bias=False),
            nn.Linear(4, 4, bias=False),
            nn.Parameter(np.ones(4)),
        )

    def forward(self, x):
        return x + self.gamma * self.fc2(self.fc1(x))


def depths_of(model):
    network = network_of(model, 7, Recipe(model="", image_size=8).preprocessing)
    depths = parameter_depths(network)
    return [depths[name] for name in network.parameters if name in depths and not name.endswith("bias")]


def test_blocks_are_layers_and_take_what_runs_between_them():
    stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    body = nn.Sequential(Block(), nn.Conv2d(4, 4, 2, stride=2), Block())
    model = nn.Sequential(stem, body, nn.LayerNorm(4), nn.GlobalAvgPool(), nn.LayerNorm(4), nn.Linear(4, 7))
    assert depths_of(model) == [3, 3, 3, *[2, 2, 2], *[1, 1, 1, 1, 1], 0, 0]


def test_without_blocks_each_convolution_or_linear_layer_is_one():
    assert depths_of(RECIPE_LAYERS) == [3, 3, 2, 1, 1, 0]


def test_it_scales_each_step_and_leaves_the_running_statistics_alone():
    def changes(layer_decay):
        replica = replica_of(RECIPE_LAYERS, optimizer={"layer_decay": layer_decay})
        before = replica.weights()
        replica.accumulate(*random_batch(4, 8), 4)
        replica.update(0.1, 1)
        return {name: values - before[name] for name, values in replica.weights().items()}

    plain, decayed = changes(None), changes(0.5)
    ratios = {name: np.linalg.norm(decayed[name]) / np.linalg.norm(plain[name]) for name in plain}
    assert [ratios[f"layers.{index}.weight"] for index in (0, 1, 2, 4)] == pytest.approx([1 / 8, 1 / 4, 1 / 2, 1])
    assert [ratio for name, ratio in ratios.items() if "running" in name] == [1] * 4


def test_it_is_refused_for_a_single_layer():
    blueprint = load_blueprint("demo", ["model=[{type: connected, outputs: classes}]", "optimizer.layer_decay=0.5"])
    with pytest.raises(InputError, match=r"optimizer\.layer_decay: has no effect here"):
        blueprint.check(RecipeUse.RUN, blueprint.network())
