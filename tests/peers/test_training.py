"""Optimisers, losses and schedules against PyTorch's and timm's, over several updates in float64."""

import numpy as np
import pytest
import timm
import timm.optim
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from timm.data.mixup import mixup_target
from timm.loss import BinaryCrossEntropy
from timm.scheduler import StepLRScheduler
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from kilonet import layers as L
from kilonet.config.recipe import Recipe
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.linear_probe import PENALTY, fitted_classifier
from tests.support.networks import random_batch, replica_of

LAYERS = (
    L.Convolution(name="0", norm_name="1", filters=12, size=3, batch_norm=True, activation="tanh"),
    L.Connected(name="4", outputs="classes"),
    L.Softmax(),
)
ADAM = {"betas": (0.8, 0.9), "epsilon": 1e-4}


def peer_of(replica):
    peer = nn.Sequential(
        nn.Conv2d(3, 12, 3, bias=False), nn.BatchNorm2d(12), nn.Tanh(), nn.Flatten(), nn.Linear(432, 7)
    )
    peer.double().load_state_dict({name: torch.tensor(values) for name, values in replica.weights().items()})
    return peer


def assert_same(found, peer):
    for name, values in found.items():
        np.testing.assert_allclose(values, peer.state_dict()[name].numpy(), 1e-6, 1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("clip_norm", "decay_all", "reduce"), [(None, False, "exact"), (0.3, True, "fp32"), (99, False, "exact")]
)
@pytest.mark.parametrize(
    ("keys", "theirs"),
    [
        ({"name": "sgd"}, lambda groups: torch.optim.SGD(groups, momentum=0.9)),
        ({"name": "lars", "trust": 0.5}, lambda groups: timm.optim.Lars(groups, momentum=0.9, trust_coeff=0.5)),
        ({"name": "lars", "nesterov": True}, lambda groups: timm.optim.Lars(groups, momentum=0.9, nesterov=True)),
        ({"name": "adam", **ADAM}, lambda groups: torch.optim.Adam(groups, betas=(0.8, 0.9), eps=1e-4)),
        ({"name": "adamw"}, lambda groups: torch.optim.AdamW(groups)),
        ({"name": "adamw", **ADAM}, lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-4)),
        ({"name": "lamb"}, lambda groups: timm.optim.Lamb(groups, max_grad_norm=None)),
        ({"name": "rmsproptf"}, lambda groups: timm.optim.RMSpropTF(groups, momentum=0.9)),
        (
            {"name": "rmsproptf", "momentum": 0, "alpha": 0.3, "epsilon": 1e-3},
            lambda groups: timm.optim.RMSpropTF(groups, alpha=0.3, eps=1e-3),
        ),
    ],
)
def test_optimisers_with_clipping_and_ema(keys, theirs, clip_norm, decay_all, reduce):
    keys = keys | {"weight_decay": 0.05, "clip_norm": clip_norm, "decay_all": decay_all}
    replica = replica_of(LAYERS, optimizer=keys, ema_decay=0.7, reduce=reduce)
    peer = peer_of(replica)
    optimizer = theirs(
        [{"params": [own], "weight_decay": 0.05 * (decay_all or own.ndim > 1)} for own in peer.parameters()]
    )
    average = AveragedModel(peer, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    for step in range(1, 7):
        images, labels, dropout_keys = random_batch(5, 8, seed=step)
        replica.accumulate(images, labels, dropout_keys, 5)
        replica.update(0.02 / step, 1, step)
        optimizer.zero_grad()
        F.cross_entropy(peer(torch.tensor(images).permute(0, 3, 1, 2)), torch.tensor(labels)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(peer.parameters(), clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = 0.02 / step
        optimizer.step()
        average.update_parameters(peer)
    with replica.averaged():
        assert_same(replica.weights(), average.module)
    assert_same(replica.weights(), peer)


def test_frozen_statistics_are_batch_norm_in_eval_mode():
    replica = replica_of(LAYERS, optimizer={"weight_decay": 0}, freeze_statistics=True)
    peer = peer_of(replica).eval()
    sgd = torch.optim.SGD(peer.parameters(), 0.1, 0.9)
    for step in range(3):
        images, labels, keys = random_batch(5, 8, seed=step)
        replica.accumulate(images, labels, keys, 5)
        replica.update(0.1, 1)
        sgd.zero_grad()
        F.cross_entropy(peer(torch.tensor(images).permute(0, 3, 1, 2)), torch.tensor(labels)).backward()
        sgd.step()
    assert_same(replica.weights(), peer)


def test_the_fitted_classifier_is_scikit_learns_with_balanced_classes():
    network = replica_of([L.Convolution(filters=6), L.AvgPool(), *LAYERS[1:]], classes=3).network
    labels = np.repeat([0, 1, 2], [4, 12, 40])
    features = (np.random.default_rng(0).normal(5, 2, (56, 6)) + 2 * np.eye(6)[labels]).astype(np.float32)
    found = fitted_classifier(network, features, labels)
    # Ours penalises the bias like a weight, so the peer gets it as one.
    x = np.column_stack([(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(56)])
    peer = LogisticRegression(C=1 / PENALTY, class_weight="balanced", fit_intercept=False, tol=1e-8).fit(x, labels)
    ours = torch.softmax(torch.tensor(features @ found["4.weight"].T + found["4.bias"]), 1)
    np.testing.assert_allclose(ours, peer.predict_proba(x), atol=2e-3)


def test_with_several_labels_it_is_scikit_learns_for_each_class():
    network = replica_of([L.Convolution(filters=6), L.AvgPool(), *LAYERS[1:]], classes=3).network
    rng = np.random.default_rng(0)
    targets = np.float32(rng.random((56, 3)) < [0.1, 0.4, 0.7])
    features = (rng.normal(5, 2, (56, 6)) + 3 * np.tile(targets, 2)).astype(np.float32)
    found = fitted_classifier(network, features, targets)
    x = np.column_stack([(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(56)])
    peers = [LogisticRegression(C=1 / PENALTY, fit_intercept=False, tol=1e-8).fit(x, column) for column in targets.T]
    ours = torch.sigmoid(torch.tensor(features @ found["4.weight"].T + found["4.bias"]))
    np.testing.assert_allclose(ours.T, [peer.predict_proba(x)[:, 1] for peer in peers], atol=2e-3)


@pytest.mark.parametrize("mixing", [{}, {"mixup": 0.8}, {"cutmix": 1.0}])
@pytest.mark.parametrize("loss", [{}, {"loss": "bce"}, {"loss": "bce", "bce_threshold": 0.2}])
def test_losses_on_mixed_images(loss, mixing):
    replica = replica_of(
        LAYERS, label_smoothing=0.1, augment=mixing, optimizer={"weight_decay": 0}, reduce="fp32", **loss
    )
    peer, (scale, shift) = peer_of(replica), replica.network.preprocessing.scale_and_shift()
    sgd = torch.optim.SGD(peer.parameters(), 0.1, 0.9)
    criterion = BinaryCrossEntropy(0, loss.get("bce_threshold")) if loss else F.cross_entropy
    for step in range(5):
        # Of two images, each is both the one before the other and, as timm pairs them, its opposite.
        _, labels, keys = random_batch(2, 8, seed=step)
        pixels = np.random.default_rng(step).integers(0, 256, (2, 8, 8, 3), np.uint8)
        replica.accumulate(pixels, labels, keys, 2)
        replica.update(0.1, 1)
        label_share, share, *box = replica.recipe.augment.mixup_params(keys, 8, 8)[0].tolist()
        top, left, bottom, right = map(int, box)
        mixed = np.rint(share * pixels + (1 - share) * pixels[::-1])
        mixed[:, top:bottom, left:right] = pixels[::-1, top:bottom, left:right]
        targets = mixup_target(torch.tensor(labels), 7, label_share, 0.1).double()
        sgd.zero_grad()
        expected = criterion(peer(torch.tensor(mixed * scale + shift).permute(0, 3, 1, 2)), targets)
        expected.backward()
        sgd.step()
        assert replica.totals().loss == pytest.approx(expected.item(), rel=1e-6)
    assert_same(replica.weights(), peer)


@pytest.mark.parametrize(
    ("name", "after"),
    [
        ("cosine", lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 40)),
        ("triangular", lambda sgd: lr_scheduler.LinearLR(sgd, 1, 0, 40)),
        ("polynomial", lambda sgd: lr_scheduler.PolynomialLR(sgd, 40, 2)),
        ("step", lambda sgd: lr_scheduler.MultiStepLR(sgd, [10, 25])),
    ],
)
def test_schedules_after_a_warm_up_at_a_learning_rate_that_follows_the_batch(name, after):
    schedule = {"name": name, "warmup_epochs": 2, "warmup_start": 0.01}
    if name == "step":
        schedule["milestones"] = [4, 7]
    recipe = Recipe(model="", epochs=10, batch=1024, optimizer={"lr": 0.1, "base_batch": 256}, schedule=schedule)
    sgd = torch.optim.SGD([torch.zeros(1)], 0.4)
    theirs = lr_scheduler.SequentialLR(sgd, [lr_scheduler.LinearLR(sgd, 0.01, 1, 10), after(sgd)], [10])
    for step in range(1, 51):
        assert recipe.learning_rate(5, step) == pytest.approx(sgd.param_groups[0]["lr"]), step
        sgd.step()
        theirs.step()


def test_the_exponential_schedule_is_timms_step_schedule():
    schedule = {"name": "exponential", "decay_epochs": 2.4, "decay_rate": 0.9, "warmup_epochs": 3, "warmup_start": 0.01}
    recipe, sgd = Recipe(model="", epochs=60, schedule=schedule), torch.optim.SGD([torch.zeros(1)], 0.1)
    theirs = StepLRScheduler(sgd, 12, 0.9, warmup_t=15, warmup_lr_init=0.001, warmup_prefix=False, t_in_epochs=False)
    for done in range(300):
        theirs.step_update(done)
        assert recipe.learning_rate(5, done + 1) == pytest.approx(sgd.param_groups[0]["lr"]), done


def test_blurring_is_timms_with_zeros_outside():
    replica = replica_of(
        [L.Convolution(name="conv", filters=7, stride=2, blur=True), L.AvgPool(), L.SquaredError()], size=9
    )
    (images, labels, _), weights = random_batch(2, 9), {n: torch.tensor(v) for n, v in replica.weights().items()}
    blurred = timm.layers.BlurPool2d(3, pad_mode="constant").double()(torch.tensor(images).permute(0, 3, 1, 2))
    expected = F.conv2d(blurred, weights["conv.weight"], weights["conv.bias"]).mean((2, 3))
    np.testing.assert_allclose(replica.infer(images, labels).scores, expected.numpy(), atol=1e-12)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_stochastic_depth_drops_the_branches_that_timm_drops(name):
    peer = timm.create_model(name, drop_path_rate=0.3)
    dropped = {key: own.drop_prob for key, own in peer.named_modules() if key.endswith("drop_path")}
    definition = load_blueprint(name, ["stochastic_depth=0.3"]).network().definition
    drops = definition.indexed(DropoutFunction)
    found = {definition.nodes[index].module: drop.probability for index, drop in drops if drop.probability}
    assert found == pytest.approx(dropped)
