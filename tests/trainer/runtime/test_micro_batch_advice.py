"""When a GPU run is told to merge its micro-batches."""

import re

import pytest

from kilonet import layers as L
from kilonet.backends.cuda.target import cuda_target
from kilonet.config.recipe import Recipe
from kilonet.runtime.costs import StepCosts, micro_batch_advice
from tests.support.networks import network_of

TARGET, PLENTY, RESERVE = cuda_target("bf16"), 1 << 50, 512 << 20


def network_and_recipe(batch_norm=True, **keys):
    recipe = Recipe(model="test", **{"image_size": 32, "batch": 256, "micro_batch": 32} | keys)
    layers = L.Convolution(filters=16, batch_norm=batch_norm), L.AvgPool(), L.Connected(outputs="classes"), L.Softmax()
    return network_of(layers, 10, recipe.preprocessing), recipe


def advice(ranks=1, free_bytes=PLENTY, **keys):
    return micro_batch_advice(*network_and_recipe(**keys), TARGET, ranks, free_bytes)


def setting(**keys):
    text = advice(**keys)
    return text and int(re.search(r"micro_batch=(\d+)", text)[1])


@pytest.mark.parametrize(("ranks", "size"), [(1, 256), (2, 128), (3, None), (4, 64), (5, 64), (8, None), (9, None)])
def test_the_setting_gives_no_rank_more_images(ranks, size):
    assert setting(ranks=ranks) == size


def test_the_setting_is_the_largest_that_fits():
    needed = StepCosts(*network_and_recipe(micro_batch=128), TARGET).memory_bytes + RESERVE
    assert [setting(free_bytes=free) for free in (needed, needed - 1, RESERVE)] == [128, 64, None]


def test_the_setting_makes_no_tensor_too_large_to_index():
    assert setting(image_size=1024) == 64  # 128 images of 16 channels are 2^31 values


def test_batch_norm_is_mentioned_only_if_it_takes_statistics():
    assert "a rank runs 8 micro-batches of 32" in advice() and "over 256 images, not 32" in advice()
    assert "Batch norm" not in advice(batch_norm=False) + advice(freeze_statistics=True)
