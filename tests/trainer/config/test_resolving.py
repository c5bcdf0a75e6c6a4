"""How a recipe's sources merge, which keys are refused, and how inherited keys scale with length, size or batch."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kilonet import InputError
from kilonet.config.catalog import shipped_recipes
from kilonet.config.choices import validation_crop
from kilonet.errors import RecipeUse
from kilonet.models.lookup import load_blueprint, with_source

PUBLISHED = [name for name, path in shipped_recipes().items() if "Published:" in path.read_text("utf-8")]
WIDE = "image_size=8", "image_width=24", "interpolation=darknet", "augment.name=darknet"


def checked(name, *overrides, steps_per_epoch=100):
    blueprint = with_source(load_blueprint(str(name), overrides), steps_per_epoch=steps_per_epoch)
    blueprint.check(RecipeUse.RUN)
    return blueprint.recipe


def test_a_section_on_the_command_line_merges():
    optimizer = checked("resnet50-a1", "optimizer={lr: 0.004}").optimizer
    assert (optimizer.name, optimizer.lr, optimizer.weight_decay, optimizer.clip_norm) == ("lamb", 0.004, 0.01, 1)


def test_quotes_round_a_number_and_capitals_in_a_choice_change_nothing():
    typed = ["batch='128'", "optimizer.name=AdamW", "optimizer.lr='1e-3'", "sampling=BALANCED", "freeze=Stem"]
    recipe = load_blueprint("resnet50-a1", typed[:-1]).recipe
    plain = ["batch=128", "optimizer.name=adamw", "optimizer.lr=1e-3", "sampling=balanced"]
    assert recipe == load_blueprint("resnet50-a1", plain).recipe
    assert (recipe.micro_batch, recipe.optimizer.name, recipe.peak_lr) == (128, "adamw", 0.001)
    assert load_blueprint("resnet50-a1", typed).recipe.freeze == "Stem"


def test_another_name_drops_only_the_keys_that_the_old_one_had(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: resnet50-goyal\noptimizer: {momentum: 0.5, weight_decay: 0.3}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\noptimizer.name: adamw")
    for recipe in (checked(tmp_path / "mine.yaml"), checked(tmp_path / "base.yaml", "optimizer.name=adamw")):
        assert (recipe.optimizer.name, recipe.optimizer.weight_decay) == ("adamw", 0.3)
        assert "optimizer.momentum" not in recipe.active_keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["schedule.milestones=[5]"], "schedule.milestones: has no effect here, as it needs schedule.name=step"),
        (
            ["optimizer.name=adamw", "optimizer.momentum=0.5"],
            "it needs optimizer.name=sgd or lars or rmsproptf, not adamw",
        ),
        (["bce_threshold=0.2"], "bce_threshold: has no effect here, as it needs loss=bce"),
        (["schedule.name=step", "schedule.milestones=[30]", "epochs=10"], "would never fall at 30"),
        (["start_size=64", "grow_epochs=[2, 20]", "epochs=10"], "last epoch is 9, and the growth ends at 20"),
        (["start_size=256"], r"start_size: is above image_size \(224\)"),
        (["schedule.min_lr=0.2"], "schedule.min_lr: is above the peak learning rate"),
        (["mean=[123.675, 116.28, 103.53]"], r"mean: is for pixels from 0 to 1.*write \[0.485, 0.456, 0.406\]"),
        (["std=[58.395, 57.12, 57.375]"], r"std: is for pixels from 0 to 1.*write \[0.229, 0.224, 0.225\]"),
        (["mean=[0.1, 0.2]"], "mean: has 2 values for 3 channels"),
        ([*WIDE, "channels=1", "mean=[0.1, 0.2, 0.3]"], "mean: has 3 values for 1 channel;"),
        (["model=[{type: convolutional, filters: 2, activation: silu}]"], "'silu' is not known; write swish"),
    ],
)
def test_a_key_that_cannot_do_what_it_asks_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        checked("resnet18", *overrides)


@pytest.mark.parametrize(
    "override",
    [
        *("schedule.milestones=[]", "schedule.factor=1", "bce_threshold=none", "augment.hue=0", "freeze=None"),
        *("start_size=none", "augment.mixup=none", "optimizer.clip_norm=none", "augment.crop_ratio=[3/4, 4/3]"),
    ],
)
def test_a_key_that_is_off_or_asks_for_what_happens_anyway_is_accepted(override):
    assert checked("resnet18", override).active_keys() == checked("resnet18").active_keys()


@pytest.mark.parametrize(
    "schedule",
    ["cosine", "polynomial", "triangular", "step, milestones: [1, 2]", "darknet, policy: poly"],
)
def test_min_lr_is_the_floor_of_every_falling_schedule_and_is_zero_by_default(schedule):
    def lrs(*keys):
        recipe = checked("resnet18", "epochs=3", f"schedule={{name: {schedule}}}", *keys)
        return [recipe.learning_rate(100, step) for step in range(1, 301)]

    floored = lrs("schedule.min_lr=0.02")
    assert min(floored) >= 0.02 and floored[-1] == pytest.approx(0.02, abs=3e-4) and lrs()[-1] < 0.0011


def test_a_shortened_recipe_still_decays_and_grows():
    assert checked("resnet50-v1", "epochs=9").schedule.milestones == (3, 6)
    assert checked("resnet50-v1", "max_batches=900").schedule.milestones == (3, 6)
    assert checked("resnet18", "epochs=9", "schedule.name=step").schedule.milestones == (3, 6, 8)
    assert checked("resnet50-v1", "epochs=9", "schedule.milestones=[8]").schedule.milestones == (8,)
    recipe = checked("resnet50-ffcv", "epochs=8")
    assert [recipe.size_in(epoch) for epoch in range(8)] == [160] * 6 + [192] * 2


@given(st.sampled_from(PUBLISHED), st.sampled_from(["epochs", "max_batches"]), st.integers(4, 40))
def test_a_published_recipe_of_any_length_reaches_its_peak_falls_and_ends_at_full_size(name, key, epochs):
    recipe = checked(name, f"{key}={epochs * (100 if key == 'max_batches' else 1)}")
    lrs = [recipe.learning_rate(100, step) for step in range(1, 100 * epochs + 1, 7)]
    assert recipe.total_steps(100) == 100 * epochs and recipe.size_in(epochs - 1) == recipe.image_size
    assert max(lrs) > 0.05 * recipe.peak_lr and lrs[-1] < 0.02 * max(lrs)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_learning_rate_scales_with_the_batch_and_the_users_is_taken_as_meant(name):
    whole = checked(name)
    rule = math.sqrt if whole.optimizer.name == "lamb" else float
    assert checked(name, f"batch={2 * whole.batch}").peak_lr == pytest.approx(whole.peak_lr * rule(2))
    if not whole.optimizer.base_batch:
        assert checked(name, f"batch={2 * whole.batch}", "optimizer.lr=0.3").peak_lr == 0.3


def test_a_shipped_floor_stays_well_below_a_smaller_peak():
    assert [checked("deit-tiny", f"batch={batch}").schedule.min_lr for batch in (2048, 8)] == [1e-5, 7.8125e-8]
    assert checked("deit-tiny", "batch=8", "schedule.min_lr=5e-6").schedule.min_lr == 5e-6


def test_a_resized_recipe_keeps_its_proportions():
    ffcv, a1 = checked("resnet50-ffcv", "image_size=96"), checked("resnet50-a1", "image_size=448")
    assert (ffcv.start_size, ffcv.val_size, a1.val_resize) == (80, 128, 470)


def test_a_wide_network_validates_on_a_wide_box():
    columns = np.linspace(0, 255, 48).astype(np.uint8)
    picture = Image.fromarray(np.broadcast_to(columns[None, :, None], (16, 48, 3)).copy())
    seen = validation_crop(checked("resnet18", *WIDE, "mean=0", "std=1").preprocessing)(picture)
    np.testing.assert_allclose(seen[4, :, 0], np.linspace(0, 1, 24), atol=0.005)


@pytest.mark.parametrize("mean", ["0.25", "[0.25]"])
def test_one_channel_takes_one_mean(mean):
    images = checked("resnet18", *WIDE, "channels=1", f"mean={mean}", "std=0.5").preprocessing
    np.testing.assert_allclose(validation_crop(images)(Image.new("L", (24, 8), 255)), np.full((8, 24, 1), 1.5), 1e-6)
