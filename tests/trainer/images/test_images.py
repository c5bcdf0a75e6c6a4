import io
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kilonet import InputError
from kilonet.graph.rng import derive, uniforms
from kilonet.images.decoding import BadImageError, decode
from kilonet.images.files import shrink
from kilonet.images.jpeg import REDUCTIONS, as_jpeg
from kilonet.images.transforms import CentreCrop, RandomCrop
from tests.support.datasets import jpeg

CROP = RandomCrop(8, (0.08, 1.0), (3 / 4, 4 / 3), flip=True)
sides = st.integers(1, 600)


def test_random_numbers_are_splitmix64():
    # The reference generator's first outputs from a state of zero.
    assert derive(0, np.arange(3)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@given(st.integers(0, 2**64 - 1))
def test_an_images_uniform_numbers_are_the_top_53_bits_of_that_generator(key):
    assert uniforms(key, 23) == [(bits >> 11) / 2**53 for bits in derive(key, np.arange(23)).tolist()]


def saved(picture, form, **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def plain(mode, colour, form, size=(40, 40), **options):
    return saved(Image.new(mode, size, colour), form, **options)


ORANGE = (250, 120, 10)
ODD_FILES = {
    "png": (plain("RGB", ORANGE, "PNG"), ORANGE),
    "cmyk": (plain("CMYK", (0, 255, 255, 0), "JPEG"), (255, 0, 0)),
    "grey": (plain("L", 90, "JPEG"), (90, 90, 90)),
    "grey and alpha": (plain("LA", (90, 255), "PNG"), (90, 90, 90)),
    "palette": (plain("P", ORANGE, "PNG", transparency=b"\xfe"), ORANGE),
    "gif": (plain("P", ORANGE, "GIF"), ORANGE),
    "alpha": (plain("RGBA", (*ORANGE, 204), "PNG"), (251, 147, 59)),
    "1-bit": (plain("1", 1, "BMP"), (255, 255, 255)),
    "16-bit png": (plain("I;16", 100 * 257, "PNG"), (100, 100, 100)),
    "16-bit big-endian tiff": (plain("I;16B", 100 * 257, "TIFF"), (100, 100, 100)),
    "16-bit pgm": (b"P5 2 2 65535\n" + (100 * 257).to_bytes(2) * 4, (100, 100, 100)),
    "webp": (plain("RGB", ORANGE, "WEBP", lossless=True), ORANGE),
    "broken exif": (plain("RGB", ORANGE, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"), ORANGE),
    "bytes after the end": (plain("RGB", ORANGE, "JPEG") + b"\0\0more", ORANGE),
    "one pixel": (plain("RGB", ORANGE, "JPEG", (1, 1)), ORANGE),
    "a strip": (plain("RGB", ORANGE, "JPEG", (5000, 2)), ORANGE),
    "huge": (plain("L", 90, "JPEG", (6000, 4000)), (90, 90, 90)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ODD_FILES)
def test_odd_files_give_their_colour(kind):
    encoded, colour = ODD_FILES[kind]
    for crop in (CROP, CentreCrop(8, 9)):
        np.testing.assert_allclose(crop.of_file(encoded, "a.JPEG", 1), np.broadcast_to(colour, (8, 8, 3)), atol=2)
    np.testing.assert_allclose(decode(shrink(encoded, "a.JPEG", 8, 95), "").getpixel((0, 0)), colour, atol=3)


@pytest.mark.parametrize("content", [b"", b"<html>", jpeg("red", 0)[:-20]], ids=["empty", "text", "cut"])
def test_a_bad_image_is_named_wherever_the_crop_falls(content):
    for key in range(10):
        with pytest.raises(InputError, match=r"^some/file\.jpg: "):
            CROP.of_file(content, "some/file.jpg", key)


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    small = as_jpeg(encoded := jpeg("red", 0))
    lying = encoded[: small.height_at] + side.to_bytes(2) * 2 + encoded[small.height_at + 4 :]
    for content in (lying, b"P6 %d %d 255\n" % (side, side)):
        with pytest.raises(InputError, match="more than 150,000,000 pixels"):
            CROP.of_file(content, "a.jpg", 0)


def test_a_damaged_jpeg_is_cropped_if_pillow_can_read_it_and_otherwise_refused():
    outcomes = Counter()

    @given(st.integers(0, 700), st.integers(0, 255), st.integers(0, 99))
    def damage(offset, byte, key):
        damaged = bytearray(jpeg("red", 0))
        damaged[offset] = byte
        try:
            assert CROP.of_file(bytes(damaged), "a.jpg", key).shape == (8, 8, 3)
            outcomes["cropped"] += 1
        except BadImageError:
            with pytest.raises((OSError, SyntaxError)):
                Image.open(io.BytesIO(damaged)).load()
            outcomes["refused"] += 1

    damage()
    assert outcomes["cropped"] >= 30 and outcomes["refused"] >= 5, outcomes


JPEG_OPTIONS = st.fixed_dictionaries(
    {"progressive": st.booleans(), "subsampling": st.integers(0, 2), "restart_marker_rows": st.integers(0, 1)}
)


@given(st.integers(8, 150), st.integers(8, 150), st.integers(8, 150), st.sampled_from(REDUCTIONS), JPEG_OPTIONS)
def test_a_jpegs_upper_rows_are_those_of_the_whole(width, height, rows, reduction, options):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    encoded = saved(Image.fromarray(noise), "JPEG", **options)
    whole = Image.open(io.BytesIO(encoded))
    whole.draft(None, (width // reduction, height // reduction))
    upper, count = np.asarray(as_jpeg(encoded).decode("", reduction, rows)), -(-rows // reduction)
    assert whole.width == -(-width // reduction) and np.array_equal(upper[:count], np.asarray(whole)[:count])


@given(st.integers(64, 250), st.integers(64, 250), st.integers(0, 2**64 - 1))
def test_reduced_decoding_cuts_the_same_box(width, height, key):
    down, across = np.meshgrid(np.arange(height), np.arange(width), indexing="ij")
    encoded = saved(
        Image.fromarray(np.dstack([down, across, down]).astype(np.uint8)), "JPEG", quality=98, subsampling=0
    )
    whole = CROP(decode(encoded, ""), key).astype(int)
    assert abs(replace(CROP, reduced_decoding=False).of_file(encoded, "", key) - whole).max() <= 1
    # The ramps rise by one a pixel, so this bounds the box's error in pixels.
    assert abs(CROP.of_file(encoded, "", key) - whole).mean() < 1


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
