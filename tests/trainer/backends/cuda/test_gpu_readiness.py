"""Checks of the GPU path that need no GPU: the code that NVRTC generates, and that every launch is legal."""

import re
from functools import cache
from itertools import product

import numpy as np
import pytest

from kilonet import InputError, nn
from kilonet import layers as L
from kilonet.backends.cuda import limits, sources
from kilonet.backends.cuda.backend import CudaBackend
from kilonet.backends.cuda.emulator.device import EmulatedDevice
from kilonet.backends.cuda.gpu.compiler import compile_cubin
from kilonet.backends.cuda.gpu.discovery import Discovery, Gpu, cuda_versions
from kilonet.backends.cuda.launch import DeviceArray
from kilonet.backends.cuda.launchers import images, launches_for, tiles
from kilonet.backends.cuda.launchers.overlap import members
from kilonet.backends.cuda.target import cuda_target
from kilonet.config.recipe import Recipe
from kilonet.graph.activations import LINEAR, Activation, X, relu
from kilonet.graph.ops import ActivationGradient, Convert, flat_buffer
from kilonet.graph.parameters import FlatLayout
from kilonet.graph.tensor import DType
from kilonet.images.deferred import DeferredCrop
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts, plan_of, training_graph
from tests.simulated_gpu.machine import CARDS
from tests.support.compiling import compiler_log
from tests.support.kernels import SmallHybrid, attention_ops, default_launches, on_tile, properties_of, small_resnet
from tests.support.networks import DARKNET_LAYERS, EVERY_FUSION, EVERY_LAYER, RECIPE_LAYERS, network_of

TARGETS = [("bf16", 80), ("bf16", 90), ("fp32", 80), ("fp32", 90)]
if cuda_versions()["NVRTC"].startswith("12"):  # CUDA 13 has dropped sm_70
    TARGETS.append(("fp32", 70))


class NormsAndTokens(nn.Module):
    """Has the ops that no layer list can name."""

    def __init__(self):
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8))
        self.positions, self.norm = nn.Parameter(np.zeros((1, 4, 8))), nn.LayerNorm(8)
        self.head = nn.Sequential(nn.GlobalAvgPool(), nn.Linear(8, 14))

    def forward(self, x):
        x = self.stem(x)
        tokens = nn.to_tokens(x) + nn.resample_positions(self.positions, (2, 2), x)
        return self.head(nn.to_pixels(nn.softmax(self.norm(tokens)), x))


def launches_on(tile_shapes, ops, storage):
    launches = []
    for tile in tile_shapes:
        with on_tile(tile):
            launches += [launch for op in ops for launch in launches_for(op, storage)]
    return launches


def launches_of_images():
    crop = DeferredCrop.of(Recipe(model="test", augment={"trivial": True}).training_crop)
    arrays = (DeviceArray(0, (size,), np.dtype(np.uint8), None) for size in images.memory_sizes(crop, 4))
    return [launch for pair in images.image_launches(crop, 4, images.ImageMemory(*arrays)) for launch in pair]


@cache
def all_launches(precision):
    """Returns the launches of training and inference, fused and unfused. Those with ReLU or none are on every tile."""
    target, found = cuda_target(precision), []
    grouped = [L.Convolution(filters=8, groups=groups) for groups in (1, 2, 4, 8)]
    networks = (
        EVERY_LAYER,
        EVERY_FUSION,
        DARKNET_LAYERS,
        (*grouped, EVERY_LAYER[-2], L.SquaredError()),
        NormsAndTokens(),
    )
    for layers, fusion, training, raw in product(networks, *[(True, False)] * 3):
        recipe = Recipe(model="test", image_size=32, fusion=fusion, reduce="exact" if raw else "fp32")
        network = network_of(layers, 14, recipe.preprocessing)
        found += plan_of(network.trace(4, training=training, raw=raw), recipe, target, 4).ops
        found += recipe.update_ops(FlatLayout(network.parameters.values(), target.storage), network).ops
    keys = {"optimizer": {"name": "lamb", "clip_norm": 1}, "augment": {"mixup": 1}, "ema_decay": 0.9, "loss": "bce"}
    recipe = Recipe(model="test", image_size=32, batch=4, **keys)
    network = network_of(RECIPE_LAYERS, 7, recipe.preprocessing)
    optimizer = recipe.update_ops(FlatLayout(network.parameters.values(), target.storage), network)
    found += *plan_of(training_graph(network, recipe), recipe, target, 4).ops, *optimizer.ops, optimizer.swap
    rmsprop = Recipe(model="test", optimizer={"name": "rmsproptf"})
    found += rmsprop.update_ops(FlatLayout(network.parameters.values(), target.storage), network).ops
    wide, narrow = flat_buffer("wide", 64), flat_buffer("narrow", 64, DType.BF16)
    found += Convert(wide, narrow), Convert(narrow, wide)
    # Each activation and each epilogue has GEMM modules of its own.
    rectified = [op for op in found if fused_slopes(op) <= {LINEAR.slope, Activation(relu(X)).slope}]
    recipe = Recipe(model="test", image_size=32, batch=4)
    hybrid = training_graph(network_of(SmallHybrid(), 7, recipe.preprocessing), recipe)
    found += plan_of(hybrid, recipe, target, 4).ops
    found += plan_of(training_graph(network, recipe, soft=True), recipe, target, 4).ops
    found += [op for head_width in (5, 32, 64, 80, 128) for op in attention_ops(1, 9, 1, head_width)]
    return [
        limits.peak_flops_launch(target.storage, None, 1, 1),
        *launches_of_images(),
        *launches_on(tiles.TENSOR_CORE_TILES[-1:], found, target.storage),
        *launches_on(tiles.ALL_TILES, rectified, target.storage),
    ]


def fused_slopes(op):
    """The derivative of each activation in an op's prologue and epilogue."""
    parts = [part for member in members(op) for part in (member, *member.parts().values())]
    forward = {part.activation.slope for part in parts if hasattr(part, "activation")}
    return forward | {part.slope for part in parts if isinstance(part, ActivationGradient)}


def test_the_networks_used_here_launch_every_kernel():
    written = {name for file in sources.KERNELS.glob("*.cu") for name in sources.kernels_in(file.read_text())}
    assert {launch.kernel for launch in all_launches("bf16")} == written


@cache
def modules_of(precision):
    return list(dict.fromkeys(launch.module for launch in all_launches(precision)))


def assert_compiles_without_spills(module, capability):
    log = compiler_log(module, capability)
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert len(reports) >= len(sources.kernels_in(module.text())) and set(reports) == {("0", "0", "0")}, (module, log)
    assert "warning" not in log.replace("nvrtc: warning: Architectures prior", "") and "serialized" not in log


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "capability"), TARGETS)
def test_every_kernel_compiles_without_spills(precision, capability):
    for module in modules_of(precision):
        if capability == 90 or not dict(module.defines).get("WGMMA"):
            assert_compiles_without_spills(module, capability)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize(("precision", "card"), [("bf16", "A100"), ("bf16", "H100"), ("fp32", "H100")])
def test_smooth_activations_do_not_spill_on_the_tiles_that_a_card_prefers(precision, card, activation):
    target, recipe = cuda_target(precision), Recipe(model="test", image_size=32, batch=4)
    graph = training_graph(network_of(small_resnet(activation, 0.1), 7, recipe.preprocessing), recipe)
    smooth = [op for op in plan_of(graph, recipe, target, 4).ops if fused_slopes(op) - {LINEAR.slope}]
    wgmma_tiles = [tile for tile in tiles.WGMMA_TILES if properties_of(card).blocks_that_fit(tile)]
    launches = launches_on([*tiles.default_tiles(properties_of(card)), *wgmma_tiles], smooth, target.storage)
    assert {"conv_forward", "conv_backward_input", "conv_backward_weights"} < {launch.kernel for launch in launches}
    for module in {launch.module for launch in launches}:
        assert_compiles_without_spills(module, CARDS[card].capability)


@pytest.mark.slow
def test_the_other_families_do_not_spill_on_an_h100():
    """On the tile that the tuner picks most, which also leaves the fewest registers."""
    target, modules = cuda_target("bf16"), set()
    for model in ("deit3_small_patch16_224", "convnext_tiny", "efficientnet_b0"):
        blueprint = load_blueprint(model, ["stochastic_depth=0.1"])
        plan = StepCosts(blueprint.network(1000), blueprint.recipe, target).plan
        modules |= {launch.module for launch in launches_on(tiles.WGMMA_TILES[:1], plan.ops, target.storage)}
    for module in modules:
        if module.file.startswith(("conv", "depthwise", "layer_norm")):
            assert_compiles_without_spills(module, 90)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 86, 89, 100, 120])
def test_one_of_each_template_compiles_for_other_cards(capability):
    # GPUs with 100 KB of shared memory use two stages.
    tile = tiles.TENSOR_CORE_TILES[0] if capability == 100 else tiles.TWO_STAGE_TILES[1]
    modules = {}
    for module in modules_of("bf16" if capability >= 80 else "fp32"):
        defines = dict(module.defines)
        shape = [defines.get(name) for name in ("TILE_ROWS", "TILE_COLUMNS", "STAGES")]
        if shape[2] is None or (shape == [tile.rows, tile.columns, tile.stages] and not defines["WGMMA"]):
            modules[module.file, defines.get("TENSOR_CORES")] = module
    absent = {file.name for file in sources.KERNELS.glob("*.cu")} - {file for file, _ in modules}
    assert absent == ({"attention_tensor_core.cu"} if capability < 80 else set())
    assert capability < 80 or modules["conv_forward.cu", 1]
    for module in modules.values():
        assert_compiles_without_spills(module, capability)


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(InputError, match="cannot compile for sm_35"):
        compile_cubin(sources.Module("limits.cu", ()), 35)


def test_ranks_take_the_visible_gpus_in_turn():
    gpus = tuple(Gpu(index, "A100", 80, 1 << 35, f"0000:0{index}:00.0") for index in range(2))
    assert [Discovery(gpus).for_local_rank(rank).index for rank in range(3)] == [0, 1, 0]


def test_an_older_gpu_gets_float32_and_refuses_bf16():
    device = EmulatedDevice()
    device.capability = 70
    assert CudaBackend(device).storage.operand == np.float32
    with pytest.raises(InputError, match="bf16 needs sm_80"):
        CudaBackend(device, "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet50", "alexnet", "vgg16", "darknet19", "convnext_tiny", "efficientnet_b0"])
def test_full_size_launches_are_within_cudas_limits(model):
    device, storage = EmulatedDevice(), cuda_target("bf16").storage
    device.properties = properties_of("L4")  # the least shared memory of any GPU with bf16
    launches = default_launches(model, device.properties)
    for launch in launches:
        device.bind(launch.resolved(lambda tensor: DeviceArray(0, tensor.shape, storage.dtype(tensor), None)))
    assert len(launches) > 2 * len({node.layer for node in load_blueprint(model).network().definition.nodes[1:]})


def test_float32_fits_the_shared_memory_of_sm_75():
    assert max(launch.shared_bytes for launch in all_launches("fp32")) <= properties_of("T4").max_block_shared_bytes
