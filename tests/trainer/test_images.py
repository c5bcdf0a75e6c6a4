import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kilonet import InputError
from kilonet.draws import derive, uniforms
from kilonet.images.decoding import decode
from kilonet.images.transforms import CentreCrop, RandomCrop
from tests.support.datasets import jpeg

CROP = RandomCrop(8, (0.08, 1.0), (3 / 4, 4 / 3), flip=True)
sides = st.integers(1, 600)


def test_draws_are_splitmix64():
    # The reference generator's first outputs from a state of zero.
    assert derive(0, np.arange(3)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize(
    ("mode", "colour", "form", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("1", 1, "BMP", (255, 255, 255)),
    ],
)
def test_other_modes_become_rgb(mode, colour, form, expected):
    encoded = io.BytesIO()
    Image.new(mode, (4, 4), colour).save(encoded, form)
    assert decode(encoded.getvalue(), "a.JPEG").getpixel((1, 1)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("content", [b"", b"<html>", jpeg("red", 0)[:-150]], ids=["empty", "text", "cut"])
def test_a_bad_image_is_named(content):
    with pytest.raises(InputError, match=r"^some/file\.jpg: "):
        decode(content, "some/file.jpg")


@given(sides, sides, st.integers(0, 2**64 - 1))
def test_a_random_box_lies_inside_the_image(width, height, key):
    left, top, right, bottom = CROP.box(width, height, uniforms(key, 22))
    assert 0 <= left < right <= width and 0 <= top < bottom <= height


def test_random_crops_follow_the_key_and_mirror_half_the_time():
    ramp = Image.fromarray(np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (200, 200, 3)))
    crops = [CROP(ramp, key).astype(int) for key in range(400)]
    assert np.mean([crop[0, 0, 0] > crop[0, -1, 0] for crop in crops]) == pytest.approx(0.5, abs=0.07)
    assert len({crop.tobytes() for crop in crops}) > 350
    assert np.array_equal(CROP(ramp, 7), crops[7])


@given(sides, sides)
def test_the_centre_crop_is_a_resize_and_then_a_crop(width, height):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    size = [int(12 * extent / min(width, height)) for extent in (width, height)]
    left, top = (round((extent - 9) / 2) for extent in size)
    expected = picture.resize(size, Image.Resampling.BILINEAR).crop((left, top, left + 9, top + 9))
    assert abs(CentreCrop(9, 12)(picture).astype(int) - np.asarray(expected)).max() <= 1
