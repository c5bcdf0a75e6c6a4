"""Models in kilonet.nn against their twins in PyTorch."""

import inspect
import math
import re

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models.inception_next import MetaNeXtBlock

import kilonet
from kilonet import nn
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.backends.selection import open_backend
from kilonet.config.recipe import Recipe
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.graph.parameters import Role
from kilonet.runtime.replica import Replica
from tests.peers.twins import TWINS, Pool
from tests.support import modules
from tests.support.commands import REPOSITORY
from tests.support.networks import network_of, random_batch, relative_error

CLASSES, IMAGES, LR, DECAY = 7, 6, 0.05, 0.05


def twin_of(kind):
    """No vector is left at zero, one or 1e-6, which would hide mistakes."""
    torch.manual_seed(0)
    twin = TWINS[kind](CLASSES)
    for parameter in twin.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter) * (parameter.ndim == 1)
    return twin.double()


def state_of(twin):
    return {name: values.numpy().copy() for name, values in twin.state_dict().items() if "num_batches" not in name}


def largest_error(found, expected):
    """Each tensor's error, relative to its norm. A gradient that should be zero is held to the scale of the others."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * np.median([np.linalg.norm(values) for values in expected.values()])
    errors = {
        name: np.linalg.norm(found[name] - values) / max(np.linalg.norm(values), floor)
        for name, values in expected.items()
    }
    return max(errors.values()), max(errors, key=errors.get)


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize(
    ("device", "tolerance", "reduce"), [("float64", 1e-6, "fp32"), ("cpu", 1e-3, "exact"), ("cuda-emu", 1e-3, "exact")]
)
def test_logits_gradients_and_five_updates(kind, device, tolerance, reduce):
    twin, optimizer = twin_of(kind), {"name": "sgd", "weight_decay": DECAY}
    recipe = Recipe(model=kind, image_size=modules.SIZE, reduce=reduce, optimizer=optimizer)
    network = network_of(modules.MODELS[kind](CLASSES), CLASSES, recipe.preprocessing)
    replica = Replica(network, recipe, CpuBackend(np.float64) if device == "float64" else open_backend(device, "fp32"))
    start = network.without_aliases(state_of(twin), "the twin")
    replica.load(start)
    learning = {name: parameter for name, parameter in twin.named_parameters() if parameter.requires_grad}
    decayed = {name for name, parameter in learning.items() if parameter.ndim > 1 or name == "power"}
    groups = [
        {"params": [parameter], "weight_decay": DECAY * (name in decayed)} for name, parameter in learning.items()
    ]
    sgd, errors = torch.optim.SGD(groups, lr=LR, momentum=0.9), []

    for step in range(5):
        images, labels, keys = random_batch(IMAGES, modules.SIZE, classes=CLASSES, seed=step)
        x = torch.from_numpy(images).permute(0, 3, 1, 2)
        for index, dropout in network.definition.indexed(DropoutFunction):
            masked = twin.get_submodule(network.definition.nodes[index].module)
            masked.keys, masked.salt = keys, dropout.salt
        logits = replica.infer(images, labels, network.giving_logits).scores
        errors.append((relative_error(logits, twin.eval()(x).detach().numpy()), "logits"))
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(twin.train()(x), torch.from_numpy(labels)).backward()
        replica.accumulate(images, labels, keys, IMAGES)
        gradients = replica.gradients()
        assert not any(values.any() for name, values in gradients.items() if name not in learning)
        expected = {name: parameter.grad.numpy() for name, parameter in learning.items()}
        errors.append(largest_error({name: gradients[name] for name in learning}, expected))
        sgd.step()
        replica.update(LR, 1)
    # The changes, which are a harder test than the weights.
    changes = ({name: end[name] - start[name] for name in start} for end in (replica.weights(), state_of(twin)))
    errors.append(largest_error(*changes))
    print(f"largest relative error {max(errors)}")
    assert max(errors)[0] < tolerance, max(errors)


@pytest.mark.parametrize("kind", TWINS)
def test_a_twins_state_dict_loads_and_an_export_loads_back(kind, tmp_path):
    twin, recipe = twin_of(kind).float().eval(), tmp_path / "recipe.yaml"
    save_file({name: values.clone() for name, values in twin.state_dict().items()}, tmp_path / "twin.safetensors")
    recipe.write_text(f"model: {modules.__file__}\nmodel_args: {{kind: {kind}}}\nimage_size: {modules.SIZE}")
    model = kilonet.load(recipe, weights=tmp_path / "twin.safetensors", classes=CLASSES, device="cpu")
    x, read = torch.randn(3, 3, modules.SIZE, modules.SIZE), []
    classifier = [module for module in twin.modules() if isinstance(module, torch.nn.Linear)][-1]
    classifier.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].detach()))
    np.testing.assert_allclose(model.logits(x.numpy()), twin(x).detach(), 1e-4, 1e-5)
    np.testing.assert_allclose(model.features(x.numpy()), read[0], 1e-4, 1e-5)
    model.train_step(x.numpy(), [0, 1, 2], lr=0.1)
    model.save(tmp_path / "export.safetensors")
    twin.load_state_dict(load_file(tmp_path / "export.safetensors"), strict=True)
    exported = kilonet.load(tmp_path / "export.safetensors", device="cpu")
    np.testing.assert_allclose(exported.logits(x.numpy()), twin(x).detach(), 1e-4, 1e-5)


PEERS = vars(torch.nn) | {"Attention": timm.layers.Attention, "DropPath": timm.layers.DropPath}


@pytest.mark.parametrize("name", [name for name in nn.__all__ if inspect.isclass(PEERS.get(name))])
def test_modules_have_pytorchs_arguments_and_defaults(name):
    def arguments(kind):
        found = inspect.signature(kind.__init__).parameters.values()
        named = (each for each in found if each.kind is each.POSITIONAL_OR_KEYWORD)
        return [
            (each.name, each.default)
            for each in named
            if each.name not in ("device", "dtype", "min_value", "max_value")
        ]

    if name not in ("Parameter", "Buffer", "Sigmoid", "Tanh"):
        assert arguments(getattr(nn, name)) == arguments(PEERS[name])


INITIALIZERS = {
    None: {},
    "uniform_": {"a": -0.5, "b": 2},
    "normal_": {"mean": 1, "std": 3},
    "trunc_normal_": {"mean": 0.5, "std": 2, "a": -1, "b": 3},
    "xavier_uniform_": {"gain": 2},
    "xavier_normal_": {},
    "kaiming_uniform_": {"a": 0.5, "mode": "fan_out"},
    "kaiming_normal_": {"nonlinearity": "tanh"},
}


@pytest.mark.parametrize("initializer", INITIALIZERS)
def test_initial_distributions(initializer):
    torch.manual_seed(0)
    ours, theirs = (
        library.Sequential(
            library.Conv2d(3, 900, (1, 2)),
            library.Conv2d(900, 900, (3, 1), groups=100),
            pool(),
            library.Linear(900, 900),
        )
        for library, pool in ((nn, nn.GlobalAvgPool), (torch.nn, Pool))
    )
    for library, module in ((nn, ours), (torch.nn, theirs)) if initializer else ():
        for index in (0, 1, 3):
            getattr(library.init, initializer)(module[index].weight, **INITIALIZERS[initializer])
    drawn = network_of(ours, 900, Recipe(model="test", image_size=4).preprocessing).initial_weights(0)
    for name, values in state_of(theirs).items():
        sample, expected = (np.sort(array.ravel()[:20_000]) for array in (drawn[name], values))
        # Kolmogorov and Smirnov's statistic.
        gap = abs(np.searchsorted(sample, expected) - np.arange(len(expected))).max() / len(expected)
        assert gap < 2.7 * math.sqrt(2 / len(expected)), name


def test_the_manuals_block_is_timms(tmp_path):
    page = (REPOSITORY / "docs/models.md").read_text("utf-8")
    names = {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class Block" in code), names)
    ours = nn.Sequential(nn.Conv2d(3, 32, 1), names["Block"](32), nn.GlobalAvgPool(), nn.Linear(32, CLASSES))
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(3, 32, 1), MetaNeXtBlock(32, ls_init_value=0.5), Pool(), torch.nn.Linear(32, CLASSES)
    ).double()
    recipe = Recipe(model="test", image_size=14, reduce="fp32")
    network = network_of(ours, CLASSES, recipe.preprocessing)
    replica, (images, labels, keys) = Replica(network, recipe, CpuBackend(np.float64)), random_batch(4, 14)
    network.check_weights(state_of(theirs), "timm's block")
    replica.load(state_of(theirs))
    replica.accumulate(images, labels, keys, 4)
    logits = theirs(torch.from_numpy(images).permute(0, 3, 1, 2))
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()}
    assert largest_error(replica.gradients(), expected)[0] < 1e-6
    assert network.parameters["1.gamma"].role is Role.UNDECAYED
