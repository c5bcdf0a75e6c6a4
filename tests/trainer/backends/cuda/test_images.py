"""The kernels that resize and augment, against Pillow. They must give its bytes."""

import io
import itertools
import platform
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageEnhance

from kilonet.config.recipe import Recipe
from kilonet.images.deferred import MAX_AREA, DeferredCrop
from kilonet.images.effects import (
    RAND_OPERATIONS,
    TRIVIAL_OPERATIONS,
    Draws,
    Effects,
    Erased,
    Noise,
    rand_amount,
    trivial_amount,
)
from kilonet.images.regions import Region, Span
from kilonet.images.transforms import CentreCrop, CropWithEffects, RandomCrop
from tests.support.datasets import shared

# On ARM, Pillow is compiled with fused multiply-adds.
FLOAT_TOLERANCE = int(platform.machine() != "x86_64")
FILL, NOISE = (124, 116, 104), Noise((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
KEYS = st.integers(0, 2**64 - 1)


@cache
def photographs():
    return [path.read_bytes() for path in sorted(shared("data/originals").glob("*.JPEG"))]


@cache
def generated():
    """Noise, which makes the bicubic filter overshoot; flat and two-level images, whose histograms are degenerate."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    return [saved(pixels, "PNG") for pixels in (noise, noise // 128 * 255, noise // 64 + 100, np.full_like(noise, 77))]


@pytest.fixture(params=[generated, photographs])
def files(request):
    return Files(request.param())


class Files(tuple):
    """Keeps the bytes out of Hypothesis's reports."""

    def drawn(self, data, count):
        return [self[data.draw(st.integers(0, len(self) - 1))] for _ in range(count)]

    def _repr_pretty_(self, printer, cycle):
        printer.text("files")


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def picture_of(encoded):
    return Image.open(io.BytesIO(encoded)).convert("RGB")


def run_regions(backend, cases, bicubic=False):
    """Takes a region and its draws for each image."""
    size = cases[0][0].size
    crop = DeferredCrop(CentreCrop(size, size), Effects(FILL, bicubic, rand_magnitude=1, noise=NOISE))
    rows = np.zeros(len(cases), crop.row_dtype)
    for row, case in enumerate(cases):
        crop.write_region(rows, row, *case)
    return backend.image_pipeline(len(rows), [crop])(crop, rows).to_host()


def rows_of(crop, files, keys):
    rows = np.zeros(len(files), crop.row_dtype)
    for row, (encoded, key) in enumerate(zip(files, keys, strict=True)):
        crop.write_row(rows, row, encoded, "", key)
    return rows


def assert_as_pillow(backend, crop, files, keys):
    deferred = DeferredCrop.of(crop)
    found = backend.image_pipeline(len(files), [deferred])(deferred, rows_of(deferred, files, keys)).to_host()
    expected = [crop.of_file(encoded, "", key) for encoded, key in zip(files, keys, strict=True)]
    np.testing.assert_array_equal(found, expected)


@st.composite
def spans(draw, length, size):
    """From a fraction of a pixel to past the largest that the kernels take, and often at an edge."""
    extent = min(draw(st.floats(0.25, 5 * size) | st.sampled_from([size, 2 * size, 4 * size])), length)
    start = draw(st.sampled_from([0, 1]) | st.floats(0, 1)) * (length - extent)
    resized = size + draw(st.integers(0, 5))
    return Span(start, min(start + extent, length), resized, draw(st.integers(0, resized - size)))


@settings(max_examples=60)
@given(st.data(), st.integers(1, 24), st.booleans())
def test_a_resize_is_pillows(bf16_backend, files, data, size, bicubic):
    picture = picture_of(*files.drawn(data, 1))
    picture = picture.crop((0, 0, *(data.draw(st.integers(1, side) | st.just(side)) for side in picture.size)))
    x, y = (data.draw(spans(length, size)) for length in picture.size)
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    expected = np.asarray(picture.resize((x.resized, y.resized), method, (x.start, y.start, x.end, y.end)))
    (found,) = run_regions(bf16_backend, [(Region(picture, x, y, size, bicubic), Draws())])
    np.testing.assert_array_equal(found, expected[y.first : y.first + size, x.first : x.first + size])


@pytest.mark.parametrize("bicubic", [False, True])
def test_the_widest_filter_along_each_axis_and_in_each_order(bf16_backend, bicubic):
    noise = picture_of(generated()[0])
    boxes = [(Span(3.3, 99.3, 24), Span(7, 15, 24)), (Span(7, 15, 24), Span(3.3, 99.3, 24))]
    pictures = noise.resize((300, 104)), noise.resize((104, 300))
    regions = [Region(picture, *box, 24, bicubic) for picture, box in itertools.product(pictures, boxes)]
    assert all(len(across) * len(down) <= MAX_AREA * 24**2 for across, down in map(Region.window, regions))
    found = run_regions(bf16_backend, [(region, Draws()) for region in regions])
    np.testing.assert_array_equal(found, [region.resized() for region in regions])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_every_orientation_with_and_without_a_flip(bf16_backend, kind):
    pixels, files = np.asarray(picture_of(generated()[0]))[:20, :30], []
    for orientation in range(1, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        files += [saved(pixels, kind, exif=exif)] * 4
    crop = RandomCrop(14, (0.3, 1.0), (0.75, 1.33), flip=True)
    assert {crop.region(picture_of(files[0]), key).orientation.mirrors_x for key in range(4)} == {False, True}
    assert_as_pillow(bf16_backend, crop, files, list(range(4)) * 8)


@pytest.mark.skipif(FLOAT_TOLERANCE, reason="the rotation may round differently")
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_vertical_flips_and_rotation_in_every_orientation(bf16_backend, interpolation):
    pixels, files = np.asarray(picture_of(generated()[0]))[:20, :30], []
    for orientation in range(1, 9):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        files += [saved(pixels, "JPEG", exif=exif)] * 4
    recipe = Recipe(model="", image_size=14, interpolation=interpolation, augment={"vflip": True, "rotate": 180})
    assert_as_pillow(bf16_backend, recipe.training_crop, files, list(range(len(files))))


@st.composite
def steps(draw, name, size):
    sign = draw(st.sampled_from([-1, 1]))
    if name == "hue":
        amount = draw(st.floats(-0.5, 0.5))
    elif name not in RAND_OPERATIONS or (name in TRIVIAL_OPERATIONS and draw(st.booleans())):
        amount = trivial_amount(name, draw(st.integers(0, 30)), sign)
    else:
        amount = rand_amount(name, draw(st.floats(0, 10)), sign, (size, size))
    return name, amount, FILL


@pytest.mark.parametrize("name", dict.fromkeys([*RAND_OPERATIONS, *TRIVIAL_OPERATIONS, "hue"]))
@settings(max_examples=6)
@given(st.data(), st.sampled_from([28, 37, 1, 2, 3]), st.booleans())
def test_each_operation_is_pillows(bf16_backend, files, name, data, size, bicubic):
    chosen = files if len(files) < 5 else files.drawn(data, 2)
    images = [np.asarray(picture_of(encoded).resize((size, size), Image.Resampling.NEAREST)) for encoded in chosen]
    cases = [(Region.whole(pixels), Draws((data.draw(steps(name, size)),))) for pixels in images]
    expected = [Effects(FILL, bicubic).apply(pixels, draws) for pixels, (_, draws) in zip(images, cases, strict=True)]
    np.testing.assert_allclose(run_regions(bf16_backend, cases, bicubic), expected, rtol=0, atol=FLOAT_TOLERANCE)


def test_rotation_and_enhancing_against_pillows_own_calls(bf16_backend):
    picture = picture_of(generated()[0]).crop((0, 0, 21, 21))
    angles = [0, 90, -90, 180, 135, -17.3]
    expected = [picture.rotate(angle, Image.Resampling.BICUBIC, fillcolor=FILL) for angle in angles]
    expected += [ImageEnhance.Contrast(picture).enhance(2.5), ImageEnhance.Sharpness(picture).enhance(0)]
    drawn = [*(("rotate", angle, FILL) for angle in angles), ("contrast", 2.5, FILL), ("sharpness", 0, FILL)]
    found = run_regions(bf16_backend, [(Region.whole(np.asarray(picture)), Draws((step,))) for step in drawn], True)
    np.testing.assert_allclose(found, list(map(np.asarray, expected)), rtol=0, atol=FLOAT_TOLERANCE)


@pytest.mark.parametrize(
    ("version", "dimmed", "stretched"), [((13, 0), [0, 9, 22], [0, 102, 254]), ((13, 1), [0, 9, 23], [0, 102, 255])]
)
def test_rounding_follows_the_release_of_pillow(bf16_backend, monkeypatch, version, dimmed, stretched):
    """The values are those that Pillow 13.0.0 and 13.1.0 give."""
    monkeypatch.setattr("kilonet.images.deferred.PILLOW_VERSION", version)
    region = Region.whole(np.broadcast_to(np.array([0, 10, 25], np.uint8)[:, None], (3, 3, 3)).copy())
    drawn = ("brightness", 0.91, FILL), ("autocontrast", 0, FILL)
    found = run_regions(bf16_backend, [(region, Draws((step,))) for step in drawn])
    assert found[:, 0, :, 0].tolist() == [dimmed, stretched]


@settings(max_examples=25)
@given(st.tuples(*[st.integers(-255, 255)] * 3), st.lists(st.integers(0, 19), min_size=4, max_size=4), st.none() | KEYS)
def test_lighting_and_then_erasing(bf16_backend, shifts, edges, noise_key):
    pixels = np.asarray(picture_of(generated()[0]))[:19, :19]
    rows, columns = slice(*sorted(edges[:2])), slice(*sorted(edges[2:]))
    expected = (pixels + np.array(shifts)).clip(0, 255)
    box = expected[rows, columns]
    box[:] = FILL if noise_key is None else NOISE.sample(noise_key, *box.shape[:2])
    draws = Draws(shifts=shifts, erased=Erased(rows, columns, FILL, noise_key))
    np.testing.assert_array_equal(run_regions(bf16_backend, [(Region.whole(pixels), draws)])[0], expected)


@pytest.mark.skipif(FLOAT_TOLERANCE, reason="a later effect can magnify a difference of one")
@settings(max_examples=8)
@given(st.data(), st.integers(8, 40), st.sampled_from(["bilinear", "bicubic"]), KEYS)
def test_whole_recipes_with_every_effect(bf16_backend, files, data, size, interpolation, key):
    augment = {"rand_magnitude": 9, "rand_operations": 3, "trivial": True, "color_jitter": (0.4, 0.4, 0.4, 0.1)}
    augment |= {"lighting": 0.1, "erase": 0.5, "erase_mode": data.draw(st.sampled_from(["const", "pixel"]))}
    recipe = Recipe(model="", image_size=size, interpolation=interpolation, augment=augment)
    chosen = files.drawn(data, 3)
    for crop in recipe.crops:
        assert_as_pillow(bf16_backend, crop, chosen, [key, key // 2, key // 3])


@pytest.mark.parametrize("shape", [(1, 1), (2, 500), (700, 3), (30, 33)])
def test_validation_crops_of_tiny_images_and_strips(bf16_backend, shape):
    encoded = saved(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), "PNG")
    assert_as_pillow(bf16_backend, CentreCrop(16, 19, bicubic=True), [encoded], [0])


def test_at_full_size_the_gpu_resizes_all_but_the_largest_photographs(bf16_backend):
    training, validation = Recipe(model="", interpolation="bicubic", augment={"rand_magnitude": 7}).crops
    assert_as_pillow(bf16_backend, training, photographs()[:1], [3])
    regions = rows_of(DeferredCrop.of(validation), photographs(), [0] * len(photographs()))["region"]
    is_large = [min(Image.open(io.BytesIO(encoded)).size) > 512 for encoded in photographs()]
    assert any(is_large) and (regions["columns"]["length"] == 224).tolist() == is_large


def test_a_batch_is_not_overwritten_before_the_step_has_taken_it(bf16_backend):
    """The host runs ahead, at two sizes, and nothing is read until the end."""
    effects, files = Effects(FILL, trivial=True), generated()
    crops = [
        CropWithEffects(RandomCrop(size, (0.02, 0.1), (1, 1), flip=True), effects) for size in (16, 12, 16, 16, 12)
    ]
    pipeline, targets = bf16_backend.image_pipeline(4, [DeferredCrop.of(crops[0])]), []
    for crop in crops:
        block = bf16_backend.zeros(4 * crop.row_dtype.itemsize)
        targets.append(bf16_backend.view(block, 0, (4, *crop.shape), np.dtype(np.uint8)))
    for key, (crop, target) in enumerate(zip(crops, targets, strict=True)):
        rows = rows_of(deferred := DeferredCrop.of(crop), files, [key] * 4)
        pipeline(deferred, rows).copy_to(target)
        rows["pixels"] = 0
    for key, (crop, target) in enumerate(zip(crops, targets, strict=True)):
        expected = [crop.of_file(encoded, "", key) for encoded in files]
        np.testing.assert_allclose(bf16_backend.read(target), expected, rtol=0, atol=FLOAT_TOLERANCE)
