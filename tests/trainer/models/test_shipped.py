"""What the shipped models do that timm cannot check. tests/peers/test_families.py has the rest."""

import math
import re

import numpy as np
import pytest

from kilonet import InputError, nn
from kilonet.config.recipe import Recipe
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.models.lookup import load_blueprint, model_names
from kilonet.models.shipped import MODELS
from tests.support.commands import REPOSITORY, refusal, success
from tests.support.networks import network_of

PLAIN = "plain_vit_small_patch16_224"


def drop_paths(*arguments):
    definition = load_blueprint(arguments[0], arguments[1:]).network().definition
    return [drop.probability for _, drop in definition.indexed(DropoutFunction)]


def test_the_command_lists_every_model():
    rows = dict(line.split() for line in success("models").splitlines()[1:])
    assert list(rows) == model_names() and (rows["resnet50"], rows["darknet19"]) == ("25,557,032", "20,842,376")


def test_the_manuals_table_gives_each_models_arguments():
    page, documented = (REPOSITORY / "docs/recipes.md").read_text("utf-8").partition("\n## Models\n")[2], {}
    for cells in re.findall(r"^\|[^|]*\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE):
        names, arguments = (re.findall(r"`(\w+)`", cell) for cell in cells)
        documented |= {name: {*arguments, "in_chans"} for name in names}
    assert {name: set(load_blueprint(name).model.argument_names) for name in MODELS} == {
        name: documented[name] for name in MODELS
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("vit_base_patch16_384", "did you mean 'vit_base_patch16_224'"),
        ("demo model=efficientnet-b0", "did you mean 'efficientnet_b0'"),
        ("convnext_atto.d2_in1k", "timm's weights are hf:timm/convnext_atto.d2_in1k"),
        ("zzz", "`kilonet models` and `kilonet recipes` list the names"),
        ("deit_tiny_patch16_224 model_args.width=96", "it takes embed_dim, depth, num_heads"),
        ("regnety_008 model_args.drop_rate=0.1", "write dropout"),
        ("finetune model_args.activaton=silu", "no such argument; did you mean 'activation'"),
        ("deit_tiny_patch16_224 model_args.depth=0", "model_args.depth: "),
        ("deit_tiny_patch16_224 model_args.qkv_bias=perhaps", "model_args.qkv_bias: "),
        ("deit_tiny_patch16_224 model_args.embed_dim=100", "3 heads must divide the 100 channels"),
        ("deit_tiny_patch16_224 model_args.num_heads=1", "blocks.0.attn (Attention): its heads have 192 channels"),
        ("deit_tiny_patch16_224 model_args.patch_size=256", "must be at most img_size"),
        ("deit_tiny_patch16_224 model_args.stochastic_depth=0.1", "has no such argument"),
        (f"{PLAIN} model_args.embed_dim=18", "must be a multiple of 4"),
        ("convnext_atto model_args.depths=[1,1]", "one number for each stage"),
        ("resnet18 model_args.cardinality=2", "for bottleneck blocks"),
    ],
)
def test_a_wrong_name_or_argument_is_refused(arguments, expected):
    assert expected in refusal("summary", *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("vit_tiny_patch16_224", (224, 248, "bicubic", 0.5)),
        ("vit_tiny_patch16_224 image_size=448 std=0.2", (448, 496, "bicubic", 0.2)),
        ("efficientnet_b3 val_size=144", (144, 164, "bicubic", 0.229)),
        ("resnet18 model=efficientnet_b2", (256, 292, "bicubic", 0.229)),
        ("efficientnet_b2 model=resnet18", (224, 256, "bilinear", 0.229)),
        ("resnet50-a3 model=vit_small_patch16_224", (224, 235, "bicubic", 0.5)),
        ("resnet50-a1 model=efficientnet_b3", (288, 302, "bicubic", 0.229)),
        (PLAIN, (224, 256, "bilinear", 0.5)),
    ],
)
def test_a_models_preprocessing_gives_way_to_the_recipes(arguments, expected):
    name, *overrides = arguments.split()
    images = load_blueprint(name, overrides).recipe.preprocessing
    assert (images.image_size, images.resize, images.interpolation, images.std[0]) == expected


def test_deit_3_drops_every_block_alike():
    assert drop_paths("deit3_small_patch16_224", "stochastic_depth=0.05") == [0.05] * 24


def test_a_model_that_takes_stochastic_depth_applies_it_itself(tmp_path):
    (tmp_path / "net.py").write_text(
        "from kilonet import nn\n"
        "def model(classes, stochastic_depth):\n"
        "    drops = nn.DropPath(stochastic_depth), nn.DropPath(stochastic_depth / 2)\n"
        "    return nn.Sequential(nn.GlobalAvgPool(), *drops, nn.Linear(3, classes))"
    )
    assert drop_paths(str(tmp_path / "net.py"), "stochastic_depth=0.5") == [0.5, 0.25]


def test_the_plain_vit_starts_as_big_visions():
    network = load_blueprint(PLAIN, ["model_args.depth=1"]).network()
    weights = network.initial_weights(0)
    # Row 2 and column 5 of the 14 x 14 patches, at the second of 96 frequencies.
    frequency = 10_000 ** (-1 / 95)
    expected = [wave(place * frequency) for place in (5, 2) for wave in (math.sin, math.cos)]
    assert weights["pos_embed"][0, 2 * 14 + 5, 1::96] == pytest.approx(expected)
    assert not network.parameters["pos_embed"].lr_scale and "cls_token" not in weights
    assert not (weights["head.weight"].any() or weights["head.bias"].any())
    variances = {
        "patch_embed.proj": 1 / 768,
        "blocks.0.attn.qkv": 2 / (384 + 384),
        "blocks.0.mlp.fc1": 2 / (384 + 1536),
        "pre_logits.fc": 1 / 384,
    }
    assert {name: np.var(weights[f"{name}.weight"]) for name in variances} == pytest.approx(variances, rel=0.02)


@pytest.mark.parametrize(
    ("made", "called", "message"),
    [
        ({"attn_drop": 0.1}, {}, "attn_drop=0.1 is not supported.*scores is never stored"),
        ({"qk_norm": True}, {}, "need a norm_layer"),
        ({}, {"is_causal": True}, "attn_mask and is_causal are not supported"),
    ],
)
def test_attention_refuses_what_it_cannot_do(made, called, message):
    class Net(nn.Module):
        def __init__(self):
            self.attention = nn.Attention(3, 1, **made)

        def forward(self, x):
            return nn.mean(self.attention(x, **called), dim=(1, 2))

    with pytest.raises(InputError, match=message):
        network_of(Net(), 3, Recipe(model="test", image_size=4).preprocessing)
