"""Layer-wise learning-rate decay against timm's parameter groups."""

import pytest
import timm
import torch
from timm.optim import param_groups_layer_decay

from kilonet.backends.cpu.backend import CpuBackend
from kilonet.graph.parameters import CHUNK, FlatLayout
from kilonet.models.lookup import load_blueprint


@pytest.mark.parametrize(
    "name",
    [
        *("deit_tiny_patch16_224", "deit3_small_patch16_224", "convnext_atto", "convnextv2_atto"),
        *("resnet18", "resnet50d", "seresnet50", "regnety_002", "efficientnet_b0", "mobilenetv2_100"),
    ],
)
def test_each_parameter_has_timms_scale(name):
    with torch.device("meta"):
        peer = timm.create_model(name)
    groups = param_groups_layer_decay(peer, layer_decay=0.75)
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    expected = {key: scales[parameter] for key, parameter in peer.named_parameters()}
    blueprint = load_blueprint(name, ["optimizer.layer_decay=0.75"])
    network = blueprint.network()
    layout = FlatLayout(network.parameters.values(), CpuBackend().storage)
    update = blueprint.recipe.update_ops(layout, network)
    table = update.tables[update.update.lr_scales]
    assert {key: table[layout.offsets[key] // CHUNK] for key in expected} == pytest.approx(expected)
