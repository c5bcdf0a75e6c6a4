"""The cfg parser, and [net] as a recipe."""

import math
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilonet
from kilonet import InputError
from kilonet.errors import RecipeUse
from kilonet.models.lookup import load_blueprint
from tests.support.darknet import TINY_CFG, darknet_lr

NET = "[net]\nheight=8\nwidth=8\nchannels=3\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("cfg") / "net.cfg"

    def read(text, *overrides):
        path.write_bytes(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
        blueprint = load_blueprint(str(path), overrides)
        blueprint.network().trace(2, training=True)
        return blueprint

    read.path = path
    return read


@pytest.mark.parametrize(
    "saved",
    [
        TINY_CFG.replace("\n", "\r\n"),
        TINY_CFG.replace("\n", "\r"),
        "\ufeff" + TINY_CFG,
        TINY_CFG.upper(),
        TINY_CFG.replace("=", " =\t").replace(",", ", ").replace("[", "  [ "),
        re.sub(r"(?m)(.)$", r"\1 # a remark", TINY_CFG),
        "; title\n\n" + TINY_CFG.replace("convolutional", "conv").replace("[net]", "[network]").rstrip(),
    ],
    ids=["CRLF", "CR", "BOM", "capitals", "blanks", "remarks", "aliases"],
)
def test_a_file_as_people_save_it(read, saved):
    clean, found = read(TINY_CFG), read(saved)
    assert (found.recipe, found.model.layers, found.problems(found.network())) == (clean.recipe, clean.model.layers, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[conv]\nactivation=laeky", "line 6: activation: 'laeky' is not known; did you mean 'leaky'"),
        ("[convolutinal]", "line 5: the section 'convolutinal' is not known; did you mean 'convolutional'"),
        ("policy=ploy\n[soft]", "line 5: schedule.policy: 'ploy' is not known; did you mean 'poly'"),
        ("policy=steps\nsteps=1,2\nscales=.1\n[soft]", "line 7: scales: has 1 values for 2 steps"),
        ("policy=steps\n[soft]", r"line 1: \[net\] needs steps="),
        ("learning_rate=0,01\n[soft]", "line 5: learning_rate: should be one number, with a point"),
        ("max_batches=1e5\n[soft]", "line 5: max_batches: Darknet would not read the exponent"),
        ("batch=0\n[soft]", "line 5: batch: should be at least 1"),
        ("[conv]\nfilters=many", "line 6: filters: should be a number, not 'many'"),
        ("[conv]\nfilters=0", "line 6: filters: should be greater than"),
        ("[conv]\nfilters 3", "line 6: should be key=value"),
        ("[conv]\n[conv]\nsize=9", r"line 6: layer 1 \(convolutional\): a window of size 9 does not fit"),
        ("[conv]\n[route]\nlayers=-2", "line 6: layer 1 .*-2 is not one of the 1 earlier layers"),
        ("[conv]\n[max]\nstride=2\n[route]\nlayers=0,1", "line 8: .*cannot join 1 x 4 x 4 from 1 to 1 x 8 x 8"),
        ("[conv]\n[shortcut]", r"line 6: \[shortcut\] needs from="),
        ("[soft]\n[conv]", "line 5: .*a loss must be the last layer"),
        ("[conv]\n[yolo]", r"line 6: \[yolo\] belongs to a detector"),
        ("[lstm]", r"line 5: \[lstm\] layers are not supported"),
        ("[conv]\nxnor=1", "line 6: xnor: XNOR"),
        ("[conv]\ndilation=2", "line 6: dilation: dilated"),
        ("[soft]\ntree=data/9k.tree", "line 6: tree: softmax trees"),
        ("[cost]\ntype=L1", "line 6: type: the cost 'l1' is not supported"),
        ("", "has 0 layers"),
        pytest.param("[avg]\n" * 5001, "has 5001 layers", id="many layers"),
        pytest.param("[avg]\n" + f"[route]\nlayers={'0,' * 64}\n" * 400, "more than 20000 layers", id="many routes"),
        pytest.param("#" * 2**20, "larger than 1048576 bytes", id="long"),
    ],
)
def test_refusals_name_the_line(read, text, message):
    with pytest.raises(InputError, match=f"net.cfg.*{message}"):
        read(NET + text)


@pytest.mark.parametrize(
    ("text", "message", "override"),
    [
        ("[conv]\nfliters=4", r"line 7: 'fliters' is not a key of \[conv\].*did you mean 'filters'", None),
        ("learning_rat=1\n[conv]", "line 6: 'learning_rat' is not a key .*did you mean 'learning_rate'", None),
        ("[conv]\nfilters=2\nfilters=3", "line 8: 'filters' is given again", "conv.filters=2"),
        ("[conv]\nfilters=", "line 7: 'filters' has no value", None),
        ("[conv]\nfilters=2x", "line 7: filters: Darknet reads '2x' as 2", None),
        ("subdivisions=4\n[conv]", "line 6: subdivisions: ", "subdivisions=1"),
        ("mosaic=1\n[conv]", "line 6: mosaic: kilonet does not", "mosaic=0"),
        ("clip=2\n[conv]", "line 6: clip: kilonet does not clamp", "clip=0"),
        ("[conv]\nclip=2", "line 7: clip: kilonet does not clamp", "conv.clip=0"),
        ("[conv]\nstopbackward=800", "line 7: stopbackward: .* just 800 updates", "conv.stopbackward=0"),
        ("[crop]\nshift=.1", "line 7: shift: ", "crop.shift=0"),
        ("b1=.5\n[conv]", "line 6: b1: has no effect without adam=1", "b1=0.9"),
        ("gamma=.5\n[conv]", "line 6: schedule.gamma: has no effect .* policy exp or sigmoid", None),
    ],
)
def test_a_line_that_would_not_act_stops_training_until_the_override_that_it_names(read, text, message, override):
    text = f"{NET}batch=6\n{text}"
    with pytest.raises(InputError, match=message) as refused:
        read(text).check(RecipeUse.RUN)
    if override:
        assert override in str(refused.value)
        read(text, override).check(RecipeUse.RUN)


def test_a_key_of_net_stops_training_with_another_model_too(read):
    read(NET + "batch=6\nmosaic=1\n[conv]")
    with pytest.raises(InputError, match=r"line 6: mosaic: kilonet does not.*mosaic=0"):
        load_blueprint(str(read.path), ["model=resnet18"]).check(RecipeUse.RUN)
    load_blueprint(str(read.path), ["model=resnet18", "mosaic=0"]).check(RecipeUse.RUN)


def test_prediction_ignores_bad_training_keys_but_not_bad_layer_keys(read):
    read(NET + "batch=1\nmosaic=1\nclip=2\nlearning_rat=1\n[conv]\nstopbackward=800").check(RecipeUse.PREDICT)
    with pytest.raises(InputError, match="fliters"):
        read(NET + "[conv]\nfliters=4").check(RecipeUse.PREDICT)


def test_a_batch_of_one_is_refused_until_it_is_overridden(read):
    with pytest.raises(InputError, match=r"line 5: .*for testing"):
        read(NET + "batch=1\n[conv]").check(RecipeUse.RUN)
    blueprint = read(NET + "batch=1\n[conv]", "batch=64", "subdivisions=4")
    assert (blueprint.recipe.batch, blueprint.recipe.micro_batch, blueprint.problems(blueprint.network())) == (
        64,
        16,
        [],
    )


def test_adam_moves_each_weight_by_the_learning_rate_in_its_first_update(read):
    read(NET + "batch=2\nadam=1\nlearning_rate=.01\ndecay=0\n[conn]\noutput=3\nactivation=linear\n[soft]")
    model = kilonet.load(read.path, device="cpu")
    before = model.weights()["layers.0.weight"]
    model.train_step(np.ones((2, 3, 8, 8)), [0, 0])
    moved = model.weights()["layers.0.weight"] - before
    np.testing.assert_allclose(moved, np.broadcast_to([[0.01], [-0.01], [-0.01]], moved.shape), 1e-3)


def test_upsample_repeats_each_pixel(read):
    read(NET + "[conv]\nfilters=2\nactivation=linear\n[upsample]\nstride=3\nscale=.5")
    model, x = kilonet.load(read.path, device="cpu"), np.random.default_rng(0).random((1, 3, 8, 8))
    planes = np.einsum("kc,chw->khw", model.weights()["layers.0.weight"][..., 0, 0], x[0])
    np.testing.assert_allclose(model.forward(x)[0], 0.5 * planes.repeat(3, axis=1).repeat(3, axis=2).ravel(), 0, 1e-6)


def test_overrides_take_darknets_keys_and_ours(read):
    recipe = read(TINY_CFG, "learning_rate=.5", "optimizer.momentum=0", "image_size=20", "max_batches=7").recipe
    assert (recipe.optimizer.lr, recipe.optimizer.momentum, recipe.preprocessing.shape) == (0.5, 0, (20, 20, 3))
    lasts = [read(TINY_CFG, *keys).recipe.total_steps(4) for keys in ([], ["epochs=2"], ["epochs=2", "max_batches=7"])]
    assert lasts == [18, 8, 7]


def test_a_sections_override_goes_to_the_cfg_that_gives_the_layers(read, tmp_path):
    (other := tmp_path / "other.cfg").write_text(NET + "[conv]\nfilters=2\n[avg]\n[soft]")
    assert read(TINY_CFG, f"model={other}", "conv.filters=5").model.layers[0].filters == 5
    with pytest.raises(InputError, match=r"other\.cfg has no \[conv\] that sets size"):
        read(TINY_CFG, f"model={other}", "conv.size=1")


@pytest.mark.parametrize("model", ["resnet18", "alexnet", "[{type: avgpool}]"])
def test_a_sections_override_is_refused_for_layers_that_are_not_a_cfgs(read, model):
    read(TINY_CFG)
    for recipe in (str(read.path), "demo"):
        with pytest.raises(InputError, match=r"conv\.filters: changes a section of a cfg, and .* has none"):
            load_blueprint(recipe, [f"model={model}", "conv.filters=5"])


def test_label_smoothing_gives_darknets_targets(read):
    read(NET + "batch=2\nlabel_smooth_eps=.3\n[conn]\noutput=4\nactivation=linear\n[soft]")
    model, x = kilonet.load(read.path, device="cpu"), np.random.default_rng(0).random((2, 3, 8, 8))
    expected = -(np.log(model.forward(x)) * [[0.7, 0.1, 0.1, 0.1], [0.1, 0.1, 0.7, 0.1]]).sum() / 2
    assert model.train_step(x, [0, 2]) == pytest.approx(expected, rel=1e-5)


def test_running_statistics_move_by_a_hundredth_in_each_micro_batch(read):
    read(NET + "batch=6\nsubdivisions=3\n[batchnorm]\n[avg]\n[soft]")
    model = kilonet.load(read.path, device="cpu")
    model.train_step(np.full((6, 3, 8, 8), 2.0), [0] * 6)
    assert model.weights()["layers.0.running_mean"] == pytest.approx(2 * (1 - 0.99**3), rel=1e-5)


def test_stopbackward_leaves_earlier_layers_only_their_decay(read):
    read(NET + "batch=2\nlearning_rate=.5\ndecay=.1\n[conv]\n[conv]\nstopbackward=1\n[conn]\noutput=3\n[soft]")
    model = kilonet.load(read.path, device="cpu")
    before = model.weights()
    model.train_step(np.ones((2, 3, 8, 8)), [0, 1])
    after = model.weights()
    for layer in ("layers.0", "layers.1"):
        assert (
            after[f"{layer}.weight"] == pytest.approx(0.95 * before[f"{layer}.weight"]) and not after[f"{layer}.bias"]
        )
    assert after["layers.2.bias"].all()


def test_a_feature_extractor_gives_its_features_and_does_not_train(read, tmp_path):
    read(NET + "[conv]\nfilters=2\nactivation=linear\n[max]\nstride=4\npadding=0")
    model, x = kilonet.load(read.path, device="cpu"), np.random.default_rng(0).random((1, 3, 8, 8))
    planes = np.einsum("kc,chw->khw", model.weights()["layers.0.weight"][..., 0, 0], x[0])
    model.save(tmp_path / "net.safetensors")
    for loaded in (model, kilonet.load(tmp_path / "net.safetensors", device="cpu")):
        np.testing.assert_allclose(loaded.forward(x)[0], planes.reshape(2, 2, 4, 2, 4).max(axis=(2, 4)).ravel(), 1e-5)
    with pytest.raises(InputError, match="no loss to train on"):
        model.train_step(x, [0])


@pytest.mark.parametrize(("factor", "starts"), [(2, [0, 4, 12, 28]), (1, [0, 4, 8, 12])])
def test_sgdr_restarts(read, factor, starts):
    recipe = read(NET + f"policy=sgdr\nsgdr_cycle=4\nsgdr_mult={factor}\nlearning_rate=1\n[conv]").recipe
    for start, end in pairwise(starts):
        for step in range(start + 1, end + 1):
            expected = 1e-5 + (1 - 1e-5) * math.cos(math.pi / 2 * (step - start) / (end - start)) ** 2
            assert darknet_lr(recipe, step, 100) == pytest.approx(expected)


def test_the_random_policy_is_seeded_by_the_step(read):
    recipe = read(NET + "policy=random\npower=2\nlearning_rate=1\n[conv]").recipe
    lrs = [darknet_lr(recipe, step, math.inf) for step in range(1, 2001)]
    assert np.mean(lrs) == pytest.approx(1 / 3, abs=0.02) and lrs[6] == darknet_lr(recipe, 7, math.inf)


LINES = TINY_CFG.splitlines()
SECTIONS = re.findall(
    r"\w+",
    "net conv conn max avg soft cost route shortcut scale_channels crop lrn batchnorm dropout activation upsample",
)
KEYS = re.findall(r"(\w+)=", TINY_CFG) + re.findall(
    r"\w+",
    "groups group_id from alpha beta output padding probability temperature kappa steps scales step scale gamma "
    "min_ratio label_smooth_eps stopbackward numload",
)
values = st.sampled_from(["0", "-1", "-2", "1", "2", "3", "17", "4096", "1e308", "9" * 25, ".5", "nan", "0,1", "steps"])
lines = (
    st.sampled_from(SECTIONS).map("[{}]".format)
    | st.builds("{}={}".format, st.sampled_from(KEYS), values | st.text(max_size=5))
    | st.text(max_size=12)
)


@pytest.mark.slow
def test_any_edit_loads_or_is_refused(read):
    outcomes = Counter()

    @settings(max_examples=600)
    @given(st.lists(st.tuples(st.integers(0, len(LINES)), st.integers(0, 2), lines), min_size=1, max_size=4))
    def edit(edits):
        edited = list(LINES)
        for start, removed, line in edits:
            edited[start : start + removed] = [line]
        try:
            recipe = read("\n".join(edited)).recipe
        except InputError as error:
            assert str(error).startswith(str(read.path)) and len(str(error)) < 500
            outcomes["refused"] += 1
        else:
            assert darknet_lr(recipe, 5, recipe.max_batches or math.inf) >= 0
            outcomes["loaded"] += 1

    edit()
    assert min(outcomes["loaded"], outcomes["refused"]) >= 30, outcomes


@given(st.binary(max_size=60))
def test_any_bytes_leave_the_layer_or_are_refused_and_in_a_comment_change_nothing(read, content):
    start = f"{NET}[conv]\n".encode()
    expected = read(start).model.layers
    try:
        assert read(start + content).model.layers[0] == expected[0]
    except InputError as error:
        assert str(error).startswith(str(read.path))
    comment = "".join(filter(str.isprintable, content.decode("latin-1")))
    assert read(start + f"# {comment}".encode()).model.layers == expected
