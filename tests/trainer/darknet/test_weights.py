"""Reading and writing .weights."""

import struct
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kilonet
from kilonet import InputError
from kilonet import layers as L
from kilonet.formats.opening import open_snapshot
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from tests.support.darknet import TINY_CFG, TINY_SIZES, header, tiny_weights
from tests.support.networks import EVERY_FUSION, RECIPE_LAYERS, model_of

WHOLE_BYTES = len(tiny_weights())
NET = "[net]\nbatch=2\nheight=1\nwidth=1\nchannels=2\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")

    def load(content, cfg=TINY_CFG):
        load.cfg.write_text(cfg)
        load.weights.write_bytes(content)
        return kilonet.load(load.cfg, load.weights, "cpu")

    load.cfg, load.weights = folder / "net.cfg", folder / "net.conv.2"
    return load


def counting(count):
    return np.arange(count, dtype="<f4").tobytes()


@pytest.mark.parametrize(
    ("start", "matrix"),
    [
        (struct.pack("<3iQ", 0, 2, 5, 10), [[3, 4], [5, 6], [7, 8]]),
        (struct.pack("<4i", 0, 1, 0, 10), [[3, 4], [5, 6], [7, 8]]),
        (struct.pack("<3fi", 0.01, 0.9, 0.0005, 10), [[3, 6], [4, 7], [5, 8]]),
    ],
)
def test_each_header(load, tmp_path, start, matrix):
    model = load(start + counting(18), NET + "[conn]\noutput=3\nbatch_normalize=1\n[soft]")
    weights = {name.removeprefix("layers.0."): values.tolist() for name, values in model.weights().items()}
    assert (weights["bn.bias"], weights["weight"], weights["bn.running_var"]) == ([0, 1, 2], matrix, [15, 16, 17])
    model.save(tmp_path / "out.weights")
    assert model.step == 5 and (tmp_path / "out.weights").read_bytes()[:20] == header(10)


def test_a_file_comes_back_byte_for_byte_through_safetensors(load, tmp_path):
    load(content := tiny_weights(seen=2**40 + 1)).save(tmp_path / "net.safetensors")
    kilonet.load(tmp_path / "net.safetensors", device="cpu").save(tmp_path / "net.weights")
    assert (tmp_path / "net.weights").read_bytes() == content


@pytest.mark.filterwarnings("ignore:.*initial values")
def test_layer_keys(load):
    conv = NET + "[conv]\nfilters=3\n"
    assert load(header() + counting(9), conv + "flipped=1").weights()["layers.0.weight"].ravel().tolist() == [
        3,
        6,
        4,
        7,
        5,
        8,
    ]
    assert load(header() + counting(6), conv + "numload=2").weights()["layers.0.bias"].tolist() == [0, 1, 0]
    weights = load(header() + counting(9), conv + "batch_normalize=1\ndontloadscales=1").weights()
    assert weights["layers.0.weight"].sum() == 33 and (weights["layers.0.bn.weight"] == 1).all()
    assert load(header() + counting(4), conv + "dontload=1\n[conv]").weights()["layers.1.weight"].sum() == 6
    assert load(header() + counting(6), NET + "[batchnorm]").weights()["layers.0.running_var"].tolist() == [4, 5]


def test_a_partial_file_trains_but_does_not_predict(load):
    whole = load(tiny_weights()).weights()
    with pytest.warns(UserWarning, match=r"leaves 7 tensors at their initial values.*'layers\.3\.weight'"):
        partial = load(tiny_weights(count=TINY_SIZES[1])).weights()
    assert [name for name in whole if (whole[name] == partial[name]).all()] == ["layers.1.weight", "layers.1.bias"]
    with pytest.raises(InputError, match=rf"has {20 + 4 * TINY_SIZES[1]} bytes, but .*net\.cfg needs {WHOLE_BYTES}"):
        open_snapshot(str(load.cfg), load.weights)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300)
@given(
    st.binary(max_size=24), st.integers(0, WHOLE_BYTES + 50) | st.sampled_from([0, 20, WHOLE_BYTES - 4, WHOLE_BYTES])
)
@example(b"", 20 + 4 * TINY_SIZES[1])
def test_any_file_loads_or_is_refused_with_both_sizes(load, start, size):
    content = (start + (tiny_weights() * 2)[len(start) :])[:size]
    load.cfg.write_text(TINY_CFG)
    load.weights.write_bytes(content)
    try:
        snapshot = open_snapshot(str(load.cfg), load.weights, may_be_untrained=True)
    except InputError as error:
        assert any(f"has {size} bytes, but {load.cfg} needs {WHOLE_BYTES - less}" in str(error) for less in (0, 4))
    else:
        assert size in {first + 4 * end for first in (16, 20) for end in accumulate(TINY_SIZES.values())}
        snapshot.network.check_weights(snapshot.weights, "the file")


def test_finished_weights_train_on_as_cleared_ones_do(load):
    x, labels = np.random.default_rng(0).random((12, 3, 14, 16)), np.arange(12) % 3
    # Without the crop, whose random numbers depend on the step.
    cfg = TINY_CFG.replace("[crop]\ncrop_height=12\ncrop_width=12\nflip=1", "")
    finished, cleared = load(tiny_weights(seen=18 * 12), cfg), load(tiny_weights(), cfg)
    with pytest.warns(UserWarning, match="it starts again"):
        losses = [[model.train_step(x, labels) for _ in range(3)] for model in (finished, cleared)]
    assert losses[0] == losses[1] and len(set(losses[0])) == 3


def test_weights_need_their_cfg(load):
    load(tiny_weights())
    for arguments in ([load.weights], ["darknet19", load.weights]):
        with pytest.raises(InputError, match=r"need their \.cfg"):
            kilonet.load(*arguments)


@pytest.mark.filterwarnings("ignore:Darknet resizes")
@pytest.mark.parametrize("name", ["resnet18", "fusions", "norm", "blur"])
def test_our_own_networks_export_with_their_normalisation(tmp_path, name):
    norm_layers = [
        L.BatchNorm(activation="relu"),
        L.MaxPool(size=2, ceil=True),
        L.Connected(outputs=7, bias=False),
        L.Softmax(),
    ]
    model = model_of({"fusions": EVERY_FUSION, "norm": norm_layers, "blur": RECIPE_LAYERS}.get(name, name), size=33)
    model.save(tmp_path / "net.weights")
    x = np.random.default_rng(0).random((2, 3, 33, 33))
    expected = model.forward((x - np.reshape(IMAGENET_MEAN, (3, 1, 1))) / np.reshape(IMAGENET_STD, (3, 1, 1)))
    found = kilonet.load(tmp_path / "net.cfg", tmp_path / "net.weights", "cpu").forward(x)
    np.testing.assert_allclose(found, expected, 1e-3, 1e-6)
    assert 0.01 < expected.max() < 0.99


def test_what_darknet_cannot_express_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Darknet cannot express it, as 'avgpool' averages over windows"):
        model_of("alexnet", size=64).save(tmp_path / "net.weights")
    assert not list(tmp_path.iterdir())


def test_an_export_never_writes_over_a_users_cfg(load, tmp_path):
    model, cfg = load(tiny_weights()), tmp_path / "net.cfg"
    cfg.write_text(other := TINY_CFG.replace("filters=8", "filters=9"))
    with pytest.raises(InputError, match=r"net\.cfg: is there already"):
        model.save(tmp_path / "net.weights")
    assert list(tmp_path.iterdir()) == [cfg] and cfg.read_text() == other
    cfg.write_text(TINY_CFG)
    model.save(tmp_path / "net.weights")
    assert cfg.read_text() == TINY_CFG
    kilonet.load(cfg, device="cpu", classes=5).save(tmp_path / "again.weights")
    model.save(tmp_path / "again.weights")
    assert len(kilonet.load(tmp_path / "again.cfg", tmp_path / "again.weights", "cpu").class_names) == 3
