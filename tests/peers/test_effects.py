"""Each augmentation against torchvision's or timm's: equal pixels for equal amounts, and equal distributions."""

import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from torchvision import transforms
from torchvision.transforms import autoaugment
from torchvision.transforms import functional as F

from kilonet.config.recipe import Recipe
from kilonet.graph.rng import derive, uniforms
from kilonet.images import effects
from kilonet.images.augment.resized_crop import ResizedCrop
from kilonet.images.effects import Effects, operate

PICTURE = Image.fromarray(np.random.default_rng(0).integers(20, 230, (60, 80, 3), np.uint8))
MEAN, BILINEAR = (124, 116, 104), Image.Resampling.BILINEAR
KEYS = derive(0, np.arange(3000)).tolist()


def ours(name):
    words = name.removesuffix("Increasing").removesuffix("Rel").replace("X", "_x").replace("Y", "_y")
    return words.replace("Add", "_add").replace("Color", "colour").lower()


def test_rotation_is_random_rotations():
    rotation = Recipe(model="", augment={"rotate": 30}).training_crop.effects
    angles = [rotation.draw(key, *PICTURE.size).steps[0][1] for key in KEYS]
    torch.manual_seed(0)
    theirs = [transforms.RandomRotation.get_params([-30, 30]) for _ in KEYS]
    np.testing.assert_allclose(*(np.percentile(drawn, range(0, 101, 10)) for drawn in (angles, theirs)), atol=2)
    for key, angle in zip(KEYS[:20], angles, strict=False):
        expected = F.rotate(PICTURE, angle, F.InterpolationMode.BILINEAR)
        np.testing.assert_array_equal(rotation(np.asarray(PICTURE), key), expected)


def test_the_lists_of_operations():
    assert sorted(map(ours, auto_augment._RAND_INCREASING_TRANSFORMS)) == sorted(effects.RAND_OPERATIONS)
    assert sorted(map(ours, transforms.TrivialAugmentWide()._augmentation_space(31))) == sorted(
        effects.TRIVIAL_OPERATIONS
    )


@pytest.mark.parametrize("name", auto_augment._RAND_INCREASING_TRANSFORMS)
def test_rand_augment(name):
    for magnitude, sign in ((m, s) for m in (0.4, 3, 6.7, 10) for s in (1, -1)):
        theirs = auto_augment.AugmentOp(
            name, 1, magnitude, {"img_mean": MEAN, "interpolation": Image.Resampling.BICUBIC}
        )
        with patch.object(random, "random", return_value=float(sign < 0)):
            expected = theirs(PICTURE)
        amount = effects.rand_amount(ours(name), magnitude, sign, PICTURE.size)
        np.testing.assert_array_equal(operate(PICTURE, ours(name), amount, Image.Resampling.BICUBIC, MEAN), expected)


@pytest.mark.parametrize("name", transforms.TrivialAugmentWide()._augmentation_space(31))
def test_trivial_augment(name):
    magnitudes, is_signed = transforms.TrivialAugmentWide()._augmentation_space(31)[name]
    # At step 15 their float32 falls just short of 16 pixels, and is cut to 15.
    steps = [step for step in range(31) if step != 15 or not name.startswith("Translate")]
    for step, sign in ((step, sign) for step in steps for sign in (1, -1)):
        magnitude = float(magnitudes[step]) * (sign if is_signed else 1) if magnitudes.ndim else 0
        expected = autoaugment._apply_op(PICTURE, name, magnitude, F.InterpolationMode.BILINEAR, None)
        found = operate(PICTURE, ours(name), effects.trivial_amount(ours(name), step, sign), BILINEAR, (0, 0, 0))
        # Their magnitudes are float32, which moves the odd pixel across a rounding or the image's edge.
        assert (abs(np.asarray(found, int) - np.asarray(expected)) > 1).mean() < 0.001, (step, sign)


def test_colour_jitter():
    jitter = Effects(MEAN, jitter=(0.4, 0.3, 1.5, 0.1))
    adjust = {
        "brightness": F.adjust_brightness,
        "contrast": F.adjust_contrast,
        "colour": F.adjust_saturation,
        "hue": F.adjust_hue,
    }
    drawn = [list(jitter.steps([key] * 3, 80, 60)) for key in KEYS]
    for name, amount, _ in (step for steps in drawn[:10] for step in steps):
        np.testing.assert_array_equal(operate(PICTURE, name, amount, BILINEAR, MEAN), adjust[name](PICTURE, amount))
    theirs = transforms.ColorJitter(0.4, 0.3, 1.5, 0.1)
    for name, bounds in zip(adjust, (theirs.brightness, theirs.contrast, theirs.saturation, theirs.hue), strict=True):
        amounts = [amount for steps in drawn for own, amount, _ in steps if own == name]
        assert (min(amounts), max(amounts)) == pytest.approx(bounds, abs=0.01)
    assert len({tuple(name for name, _, _ in steps) for steps in drawn}) == 24


def test_how_often_rand_augment_acts_and_how_hard():
    drawn = [list(Effects(MEAN, rand_magnitude=7).steps([key] * 3, 80, 60)) for key in KEYS]
    assert [count / 3000 for _, count in sorted(Counter(map(len, drawn)).items())] == pytest.approx(
        [0.25, 0.5, 0.25], abs=0.04
    )
    angles = np.array([amount for steps in drawn for name, amount, _ in steps if name == "rotate"])
    assert (abs(angles).mean(), abs(angles).std(), (angles > 0).mean()) == pytest.approx((21, 1.5, 0.5), rel=0.2)


def test_erasing():
    torch.manual_seed(0)
    theirs = [
        transforms.RandomErasing.get_params(torch.zeros(3, 60, 80), (0.02, 0.33), (0.3, 3.3), [0])[:4] for _ in KEYS
    ]
    boxes = [effects.erased_box(60, 80, uniforms(key, 22)) for key in KEYS]
    found = [
        (rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start) for rows, columns in boxes
    ]
    for summary in (np.mean, np.std):
        np.testing.assert_allclose(summary(found, axis=0), summary(theirs, axis=0), rtol=0.06)
    erased = [Effects(MEAN, erase=0.25)(np.zeros((9, 9, 3), np.uint8), key) for key in KEYS]
    assert np.mean([image.any() for image in erased]) == pytest.approx(0.25, abs=0.03)
    assert {tuple(pixel) for image in erased[:50] for pixel in image.reshape(-1, 3)} == {(0, 0, 0), MEAN}


def test_erasing_with_noise_is_timms_but_for_uint8():
    recipe = Recipe(model="", augment={"erase": 1, "erase_mode": "pixel"})
    mean, std, blank = np.array(recipe.mean), np.array(recipe.std), np.full((60, 80, 3), MEAN, np.uint8)
    images = np.array([recipe.training_crop.effects(blank, key) for key in KEYS[:300]])
    random.seed(0), torch.manual_seed(0)
    erased = RandomErasing(1, mode="pixel", device="cpu")(torch.zeros(300, 3, 60, 80)).permute(0, 2, 3, 1).numpy()
    theirs = np.rint(255 * (erased * std + mean)).clip(0, 255)
    found, expected = (pixels[(pixels != MEAN).any(axis=3)] for pixels in (images, theirs))
    assert len(found) == pytest.approx(len(expected), rel=0.12)
    percents = [1, 5, 25, 50, 75, 95, 99]
    np.testing.assert_allclose(
        np.percentile(found, percents, axis=0), np.percentile(expected, percents, axis=0), atol=2
    )
    with_next_pixel = np.column_stack([found[:-1], found[1:]])
    np.testing.assert_allclose(np.corrcoef(with_next_pixel.T), np.eye(6), atol=0.02)


def test_rand_augment_may_act_every_time():
    effects = Recipe(model="", augment={"rand_magnitude": 10, "rand_probability": 1}).training_crop.effects
    assert {len(list(effects.steps([key] * 3, 80, 60))) for key in KEYS[:50]} == {2}


def test_the_shares_and_boxes_of_mixup_and_cutmix():
    np.random.seed(0)
    keys = np.array(KEYS, np.uint64)[:, None]
    mixup_params = np.concatenate([ResizedCrop(mixup=0.2, cutmix=1).mixup_params(own, 60, 80) for own in keys])
    is_cut = mixup_params[:, 4] > 0
    cuts = [cutmix_bbox_and_lam((60, 80), np.random.beta(1, 1)) for _ in KEYS]
    theirs = [(share, top, left, bottom, right) for (top, bottom, left, right), share in cuts]
    assert is_cut.mean() == pytest.approx(0.5, abs=0.03)
    for summary in (np.mean, np.std):
        np.testing.assert_allclose(
            summary(mixup_params[is_cut][:, [0, 2, 3, 4, 5]], axis=0), summary(theirs, axis=0), rtol=0.1
        )
        assert summary(mixup_params[~is_cut, 0]) == pytest.approx(summary(np.random.beta(0.2, 0.2, 10**5)), rel=0.06)
