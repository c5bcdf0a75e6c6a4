"""Whole networks against torchvision's, in float64."""

import math

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file

import kilonet
from kilonet.backends.cpu.backend import CpuBackend
from kilonet.models.lookup import load_blueprint
from kilonet.optim.optimizers import SGD
from kilonet.runtime.replica import Replica
from tests.support.networks import random_batch, relative_error

MODELS = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "alexnet", "vgg16"]
TOLERANCE = 1e-6


def torchvision_model(name, classes):
    torch.manual_seed(0)
    options = {"zero_init_residual": True} if name.startswith("resnet") else {"dropout": 0.0}
    return torchvision.models.get_model(name, num_classes=classes, **options)


def state_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items() if tensor.ndim}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) < TOLERANCE, max(errors, key=errors.get)
    print(f"largest relative error {max(errors.values()):.1e}")


@pytest.mark.parametrize(
    ("name", "size", "nesterov"), [("resnet18", 64, True), ("resnet50", 67, False), ("alexnet", 127, True)]
)
def test_output_loss_gradients_and_five_updates(name, size, nesterov):
    peer = torchvision_model(name, 10).double()
    for parameter_name, parameter in peer.named_parameters():
        if parameter_name.endswith(".weight") and not parameter.any():
            parameter.data.fill_(0.5)  # at zero, a block's last scale hides the gradients before it
    groups = [
        {"params": [parameter for parameter in peer.parameters() if parameter.ndim > 1], "weight_decay": 5e-4},
        {"params": [parameter for parameter in peer.parameters() if parameter.ndim == 1]},
    ]
    sgd = torch.optim.SGD(groups, lr=0.01, momentum=0.9, nesterov=nesterov)

    without_dropout = ["model_args.dropout=0"] if name == "alexnet" else []
    blueprint = load_blueprint(name, [f"image_size={size}", "label_smoothing=0.1", "reduce=fp32", *without_dropout])
    recipe = blueprint.recipe.model_copy(update={"optimizer": SGD(nesterov=nesterov, weight_decay=5e-4)})
    replica = Replica(blueprint.network(10), recipe, CpuBackend(np.float64, threads=2))
    start = state_of(peer)
    replica.load(start)

    for step in range(5):
        images, labels, keys = random_batch(4, size, classes=10, seed=step)
        x = torch.from_numpy(images).permute(0, 3, 1, 2)
        with torch.no_grad():
            assert relative_error(replica.infer(images, labels).scores, peer.eval()(x).softmax(1).numpy()) < TOLERANCE
        sgd.zero_grad()
        loss = torch.nn.functional.cross_entropy(peer.train()(x), torch.from_numpy(labels), label_smoothing=0.1)
        loss.backward()
        replica.accumulate(images, labels, keys, 4)
        assert_close(replica.gradients(), {key: parameter.grad.numpy() for key, parameter in peer.named_parameters()})
        sgd.step()
        replica.update(0.01, 1)
        assert replica.totals().loss == pytest.approx(loss.item(), rel=TOLERANCE)
    # The changes, which are a harder test than the weights.
    assert_close(*({key: end[key] - start[key] for key in end} for end in (replica.weights(), state_of(peer))))


@pytest.mark.parametrize("name", MODELS)
def test_names_shapes_and_initial_distributions(name):
    ours, theirs = load_blueprint(name).network(1000).initial_weights(0), state_of(torchvision_model(name, 1000))
    assert {key: values.shape for key, values in ours.items()} == {key: values.shape for key, values in theirs.items()}
    for key, expected in theirs.items():
        if expected.std() == 0:
            np.testing.assert_array_equal(ours[key], expected, key)
            continue
        sample, expected = ours[key].ravel()[:100_000], expected.ravel()[:100_000]
        # Kolmogorov and Smirnov's statistic, at a level that a thousand true matches would all pass.
        gap = abs(np.searchsorted(np.sort(sample), np.sort(expected)) - np.arange(len(expected))).max() / len(expected)
        assert gap < 2.7 * math.sqrt(2 / len(expected)), key


@pytest.mark.parametrize("name", ["resnet18", "alexnet"])
def test_torchvision_loads_an_export(name, tmp_path):
    model = kilonet.load(name, device="cpu", classes=10)
    x = np.random.default_rng(0).standard_normal((4, 3, 224, 224)).astype(np.float32)
    model.train_step(x, [0, 1, 2, 3])
    model.save(tmp_path / "net.safetensors")
    peer = torchvision_model(name, 10).eval()
    peer.load_state_dict(load_file(tmp_path / "net.safetensors"), strict=True)
    with torch.no_grad():
        np.testing.assert_allclose(model.forward(x), peer(torch.from_numpy(x)).softmax(1).numpy(), atol=1e-5)
