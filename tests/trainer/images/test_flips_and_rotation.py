"""`augment.vflip` and `augment.rotate`, against the same crop without them."""

import io
from collections import Counter

import numpy as np
import pytest
from PIL import ExifTags, Image
from pydantic import ValidationError

from kilonet.config.recipe import Recipe

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))


def saved(kind, orientation=1):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    PICTURE.save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def crop_of(name, **keys):
    return Recipe(model="", image_size=12, augment={"name": name, **keys}).training_crop


@pytest.mark.parametrize("name", ["resized_crop", "darknet"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_half_of_the_images_are_turned_upside_down_whatever_the_other_flip_does(name, kind):
    plain, flipped, both = crop_of(name, flip=False), crop_of(name), crop_of(name, vflip=True)
    outcomes = Counter()
    for key in range(400):
        encoded = saved(kind, orientation=1 + key % 8)
        first, second, third = (crop.of_file(encoded, "", key) for crop in (plain, flipped, both))
        is_upside_down = not np.array_equal(third, second)
        np.testing.assert_array_equal(third, second[::-1] if is_upside_down else second)
        outcomes[np.array_equal(first, second), is_upside_down] += 1
    assert len(outcomes) == 4 and all(70 < count < 130 for count in outcomes.values())


@pytest.mark.parametrize("name", ["resized_crop", "darknet"])
def test_rotation_comes_first_and_leaves_the_other_choices_alone(name):
    others = {"rand_magnitude": 5, "color_jitter": 0.3, "erase": 0.5}
    without, with_rotation = (crop_of(name, rotate=degrees, **others).effects for degrees in (0, 40))
    for key in range(50):
        draws = with_rotation.draw(key, 12, 12)
        assert draws._replace(steps=draws.steps[1:]) == without.draw(key, 12, 12)
        _, angle, _ = draws.steps[0]
        upright = Image.fromarray(crop_of(name).of_file(saved("PNG"), "", key))
        found = crop_of(name, rotate=40).of_file(saved("PNG"), "", key)
        assert 0 < abs(angle) <= 40
        np.testing.assert_array_equal(found, upright.rotate(angle, Image.Resampling.BILINEAR))


@pytest.mark.parametrize("degrees", [-10, 181, True])
def test_an_angle_must_be_from_0_to_180(degrees):
    with pytest.raises(ValidationError, match="rotate"):
        crop_of("resized_crop", rotate=degrees)


def test_a_greyscale_image_can_be_flipped_and_not_rotated():
    keys = {"model": "", "image_size": 12, "channels": 1, "interpolation": "darknet"}
    crop = Recipe(**keys, augment={"name": "darknet", "vflip": True}).training_crop
    assert crop.of_file(saved("PNG"), "", 0).shape == (12, 12, 1)
    with pytest.raises(ValidationError, match="3 channels"):
        Recipe(**keys, augment={"name": "darknet", "rotate": 10})
