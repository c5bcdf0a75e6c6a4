"""The techniques of the published recipes that can be checked without PyTorch. tests/peers has the rest."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kilonet import InputError
from kilonet import layers as L
from kilonet.config.catalog import shipped_recipes
from kilonet.config.recipe import Recipe
from kilonet.errors import RecipeUse
from kilonet.formats.files import index_names
from kilonet.formats.snapshot import Snapshot
from kilonet.model import Model
from kilonet.models.lookup import load_blueprint
from kilonet_workers.data.sampling import sample_training_batches
from tests.support.darknet import TINY_CFG
from tests.support.datasets import shared
from tests.support.networks import EVERY_LAYER, random_batch, replica_of


def test_a_recipe_overrides_the_keys_of_the_one_that_it_extends(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/net.yaml").write_text("[{type: connected, outputs: classes}]")
    (tmp_path / "base/first.yaml").write_text("extends: darknet-reference\nmodel: net.yaml\noptimizer: {lr: 3}")
    (tmp_path / "second.yaml").write_text("extends: base/first.yaml\nepochs: 2\nbatch: 8\noptimizer: {nesterov: true}")
    blueprint = load_blueprint(str(tmp_path / "second.yaml"), ["optimizer.base_batch=16"])
    recipe, optimizer = blueprint.recipe, blueprint.recipe.optimizer
    assert (recipe.peak_lr, optimizer.nesterov, optimizer.weight_decay) == (1.5, True, 5e-4)
    assert (recipe.total_steps(10), recipe.micro_batch, len(blueprint.model.layers)) == (20, 8, 2)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("extends: resnet50-v3", r"base\.yaml, line 1: extends: 'resnet50-v3' is not known; did you mean 'resnet50-v"),
        ("extends: gone.yaml", r"gone\.yaml: no such file"),
        ("extends: own.yaml", r"leads back to .*own\.yaml"),
        ("extends: [a, b]", "should be one recipe's name"),
        ("- {type: avgpool}", "is not a YAML recipe"),
        ("model: resnet18\noptimizer: {momentum: 2}", r"base\.yaml, line 2: optimizer\.momentum"),
    ],
)
def test_a_fault_is_named_in_the_file_that_has_it(tmp_path, base, message):
    (tmp_path / "base.yaml").write_text(base)
    (tmp_path / "own.yaml").write_text("extends: base.yaml\noptimizer: {lr: 1}")
    with pytest.raises(InputError, match=message):
        load_blueprint(str(tmp_path / "own.yaml"))


def test_each_published_recipe_names_its_source_and_whose_the_accuracy_is():
    published = [
        path.read_text()
        for name, path in shipped_recipes().items()
        if not name.startswith(("demo", "fine", "imagenette"))
    ]
    assert len(published) == 19
    assert all("Published: " in text and "\n# Source: " in text and "\n# Differs: " in text for text in published)


@pytest.mark.parametrize(("name", "cfg"), [("darknet-reference", "darknet"), ("darknet19-imagenet", "darknet19")])
def test_darknets_recipes_are_its_cfgs(name, cfg):
    keys = "batch=128", "subdivisions=4", "decoding=torchvision"
    theirs = load_blueprint(str(shared(f"darknet/cfgs/pjreddie/{cfg}.cfg")), keys)
    ours = load_blueprint(name, ["optimizer.lr_scaling=none"])
    assert ours.recipe.model_dump(exclude={"model"}) == theirs.recipe.model_dump(exclude={"model"})


def test_lighting_shifts_whole_images_along_the_principal_components():
    effects = Recipe(model="", augment={"lighting": 0.5}).training_crop.effects
    shifts = np.array([effects(np.full((2, 2, 3), 128, np.uint8), key) for key in range(2000)]) / 255 - 128 / 255
    assert not np.ptp(shifts, axis=(1, 2)).any()
    variances, axes = np.linalg.eigh(np.cov(shifts[:, 0, 0].T))
    np.testing.assert_allclose(np.sqrt(variances[1:]), [0.5 * 0.0188, 0.5 * 0.2175], rtol=0.06)
    np.testing.assert_allclose(abs(axes[:, 1:].T), [[0.72, 0, 0.69], [0.57, 0.58, 0.58]], atol=0.02)


@pytest.mark.parametrize(("epochs", "batch"), [(600, 1024), (100, 1024), (600, 256), (30, 4096)])
def test_a_shipped_ema_follows_the_batch_and_the_epochs_as_torchvisions_does(epochs, batch):
    keys = [f"epochs={epochs}", f"batch={batch}"]
    assert 1 - load_blueprint("resnet50-v2", keys).recipe.ema_decay == pytest.approx(2e-5 * batch / epochs, rel=0.005)
    assert load_blueprint("resnet50-v2", [*keys, "ema_decay=0.9"]).recipe.ema_decay == 0.9


def test_an_exponential_schedule_fits_a_shorter_run_unless_the_user_set_it():
    shortened = load_blueprint("efficientnet-b0", ["epochs=45"]).recipe
    assert shortened.schedule.decay_epochs == pytest.approx(0.24)
    assert shortened.learning_rate(100, 4500) == pytest.approx(0.048 * 0.97**187)
    with pytest.raises(InputError, match=r"schedule\.decay_epochs: .* would never fall"):
        load_blueprint("efficientnet-b0", ["epochs=45", "schedule.decay_epochs=50"]).check(RecipeUse.RUN)


def test_ffcvs_sizes():
    recipe = load_blueprint("resnet50-ffcv").recipe
    assert recipe.steps_by_size(range(1, 321), 10) == {160: range(1, 251), 192: range(251, 321)}
    assert (recipe.preprocessing.image_size, recipe.preprocessing.resize) == (256, 292)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 64), st.integers(1, 12), st.none() | st.just((2, 5)))
def test_sizes_only_grow_and_end_at_the_image_size(start, last, step, epochs, ramp):
    recipe = Recipe(model="", start_size=start, image_size=last, grow_step=step, epochs=epochs, grow_epochs=ramp)
    sizes = [recipe.size_in(epoch) for epoch in range(epochs)]
    assert sizes == sorted(sizes) and (sizes[-1] == last or (ramp and epochs <= 5))
    assert sizes[0] == (min(start, last) if ramp or epochs > 1 else last)
    runs = recipe.steps_by_size(range(1, 3 * epochs + 1), 3)
    assert [size for size, steps in runs.items() for _ in steps] == np.repeat(sizes, 3).tolist()


def test_repeats_go_to_other_micro_batches_with_other_keys():
    recipe = Recipe(model="", batch=12, micro_batch=4, augment={"repeats": 3})
    batches = list(sample_training_batches(recipe, np.zeros(50, int), range(1, 5), 0, 1))
    assert set(np.unique([batch.indices for batch in batches], return_counts=True)[1]) == {3}
    assert (
        all(len(set(batch.indices)) == 4 for batch in batches)
        and len(np.unique([d.augment_keys for d in batches])) == 48
    )


def test_darknets_cutmix_has_a_box_for_each_image_in_half_the_micro_batches(tmp_path):
    (tmp_path / "net.cfg").write_text(TINY_CFG.replace("[net]", "[net]\ncutmix=1"))
    blueprint = load_blueprint(str(tmp_path / "net.cfg"))
    passes = np.array(
        [blueprint.recipe.augment.mixup_params(random_batch(4, 1, seed=seed)[2], 100, 200) for seed in range(400)]
    )
    mixed = passes[passes[:, 0, 0] < 1]
    sides = (mixed[..., 4:] - mixed[..., 2:4]) / [100, 200]
    assert not blueprint.problems() and 170 < len(mixed) < 230 and (mixed[:, 0] != mixed[:, 1]).any(axis=1).all()
    assert (sides.min(), sides.max()) == pytest.approx((0.3, 0.8), abs=0.011) and (mixed[..., 4:] <= [100, 200]).all()
    np.testing.assert_allclose(mixed[..., 0], 1 - sides.prod(axis=2), rtol=1e-5)


def test_drop_path_takes_whole_images_and_keeps_the_mean():
    replica = replica_of(
        [L.Convolution(filters=2, drop_path=0.25), L.Connected(outputs="classes"), L.Softmax()], size=2, fusion=False
    )
    outputs = [next(iter(written.values())) for _, _, written in replica.run_by_op(*random_batch(2000, 2), 2000)]
    ratios = (outputs[3] / outputs[1]).reshape(2000, -1)
    assert np.ptp(ratios, axis=1).max() < 1e-12 and set(ratios.round(3).flat) == {0, 1.333}
    assert ratios.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("model", "key"), [("vgg16", "blurpool=true"), ("alexnet", "stochastic_depth=0.1")])
def test_a_key_that_would_change_nothing_is_refused(model, key):
    with pytest.raises(InputError, match="the model has no"):
        load_blueprint(model, [key]).network()


def test_predict_averages_over_the_mirror():
    replica = replica_of(EVERY_LAYER, val_flip=True, val_resize=8)
    model = Model(Snapshot(replica.network, replica.recipe, index_names(7), replica.weights()), "cpu")
    pixels, (scale, shift) = (
        np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8),
        model.preprocessing.scale_and_shift(),
    )
    x = (pixels * scale + shift).transpose(2, 0, 1)
    both = model.forward([x, x[..., ::-1]])
    np.testing.assert_allclose(model.predict(Image.fromarray(pixels))[0], both.mean(axis=0), atol=1e-6)
    assert abs(both[0] - both[1]).max() > 1e-3
