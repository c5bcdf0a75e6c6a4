"""Images as people see them: orientation, transparency, deep samples and newer formats."""

import io
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import kilonet
from kilonet.config.catalog import shipped_recipes
from kilonet.images.decoding import BadImageError, decode
from kilonet.images.files import shrink
from kilonet.images.transforms import RandomCrop
from kilonet.models.lookup import load_blueprint
from tests.support.commands import REPOSITORY, kilonet_json

DOWN, ACROSS = np.meshgrid(np.arange(96), np.arange(160), indexing="ij")
RAMPS = Image.fromarray(np.dstack([2 * DOWN, ACROSS, DOWN + ACROSS]).astype(np.uint8))
GREYS = np.arange(256).reshape(16, 16)


def saved(picture, form, orientation=None, **options):
    if orientation:
        tags = Image.Exif()
        tags[274] = orientation
        options["exif"] = tags.tobytes()
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def upright(orientation):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(RAMPS, "PNG", orientation))))).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_each_orientation_stands_upright_once(form, orientation):
    pillow_heif.register_heif_opener()
    encoded = saved(RAMPS, form, orientation)
    assert abs(np.asarray(decode(encoded, "")) - upright(orientation)).mean() < 3
    smaller = Image.fromarray(upright(orientation).astype(np.uint8)).reduce(2)
    assert abs(np.asarray(decode(shrink(encoded, "", 48, 95), "")).astype(int) - np.asarray(smaller)).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_in_part_gives_the_crop_of_the_upright_whole(orientation):
    crop, encoded = RandomCrop(12, (0.08, 1.0), (0.75, 1.33), True), saved(RAMPS, "JPEG", orientation, quality=98)
    whole = Image.fromarray(upright(orientation).astype(np.uint8))
    for key in range(12):
        assert abs(crop.of_file(encoded, "", key).astype(int) - crop(whole, key)).mean() < 1.5
        as_stored = replace(crop, decoding="torchvision").of_file(encoded, "", key)
        assert abs(as_stored.astype(int) - crop(RAMPS, key)).mean() < 1.5


@pytest.mark.parametrize(("mode", "form"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "GIF")])
def test_transparent_pixels_become_white(mode, form):
    ink = Image.new(mode, (2, 1))
    ink.putpixel((0, 0), (0,) * (len(mode) - 1) + (255,))
    assert np.asarray(decode(saved(ink, form), ""))[0, :, 0].tolist() == [0, 255]
    assert not np.asarray(decode(saved(ink, form), "", "torchvision")).any()


@pytest.mark.parametrize(
    "values",
    [
        (GREYS / 255).astype(np.float32),
        GREYS.astype(np.float32),
        (GREYS / 50 - 2).astype(np.float32),
        (GREYS * 1.02 / 255).astype(np.float32),
        *(np.rint(GREYS / 255 * (2**bits - 1)).astype(np.uint16) for bits in (8, 10, 12, 14, 16)),
        (GREYS * 16 - 1024).astype(np.int32),
    ],
    ids=lambda values: f"{values.dtype} to {values.max():g}",
)
def test_deep_greys_keep_their_contrast(values):
    for decoding in ("viewer", "torchvision"):
        assert np.array_equal(np.asarray(decode(saved(Image.fromarray(values), "TIFF"), "", decoding))[..., 0], GREYS)


def test_a_dim_image_stays_dim_and_missing_values_are_black():
    values = np.array([[0.2, np.nan, np.inf]], np.float32)
    assert np.asarray(decode(saved(Image.fromarray(values), "TIFF"), ""))[0, :, 0].tolist() == [51, 0, 255]


def png_of_16_bits(samples, colour_type):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff_of_16_bits(samples, is_deflated):
    height, width, _ = samples.shape
    strip = samples.astype("<u2").tobytes()
    strip = zlib.compress(strip) if is_deflated else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_deflated else 1, 262: 2, 273: 122, 277: 3, 278: height}
    entries = (struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(strip)}).items())
    return b"II*\0" + struct.pack("<IH", 8, 9) + b"".join(entries) + bytes(4) + strip


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colours_keep_their_contrast(bits):
    colours = np.dstack([GREYS, GREYS.T, 255 - GREYS])
    samples, opaque = np.rint(colours / 255 * (2**bits - 1)), np.full((16, 16), 65535)
    files = png_of_16_bits(samples, 2), png_of_16_bits(np.dstack([samples, opaque]), 6)
    for encoded in (*files, tiff_of_16_bits(samples, False), tiff_of_16_bits(samples, True)):
        assert np.array_equal(np.asarray(decode(encoded, "")), colours)


def test_deep_greys_with_alpha_that_would_be_black_are_refused():
    with pytest.raises(BadImageError, match=r"^a\.png: cannot decode the image: it has 16-bit samples"):
        decode(png_of_16_bits(np.dstack([GREYS * 4, np.full((16, 16), 65535)]), 4), "a.png")


def test_unscaled_takes_the_whole_range():
    encoded = saved(Image.fromarray((GREYS * 4).astype(np.uint16)), "PNG")
    assert np.array_equal(np.asarray(decode(encoded, "", "unscaled"))[..., 0], np.rint(GREYS * 4 / 257))


def test_megabytes_of_metadata_do_no_harm():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<li>edit</li>" * 300_000, zip=True)
    encoded = saved(RAMPS, "PNG", pnginfo=notes, icc_profile=bytes(3_000_000))
    assert np.array_equal(np.asarray(decode(encoded, "")), np.asarray(RAMPS))


def test_heic_without_its_extra_names_it(tmp_path):
    pillow_heif.from_pillow(RAMPS).save(tmp_path / "a.jpg")
    code = "import sys; sys.modules['pillow_heif'] = None; from kilonet.images.decoding import *; open_image('a.jpg')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "a.jpg: reading HEIC needs pillow-heif; pip install '.[heic]'" in done.stderr


@pytest.mark.parametrize("suffix", [".safetensors", ".weights"])
def test_a_new_model_predicts_upright_and_an_earlier_one_as_it_was_trained(tmp_path, finished_run, suffix):
    (tmp_path / "phone.png").write_bytes(saved(RAMPS, "PNG", 6))
    seen = Image.fromarray(upright(6).astype(np.uint8))
    for name, (run, same, other) in {
        "new": (finished_run, seen, RAMPS),
        "old": (REPOSITORY / "tests/stored/run-v2", RAMPS, seen),
    }.items():
        kilonet.load(run, device="cpu").save(path := tmp_path / f"{name}{suffix}")
        files = (path.with_suffix(".cfg"), path) if suffix == ".weights" else (path,)
        model = kilonet.load(*files, device="cpu")
        by_path, by_object, wanted, unwanted = model.predict(
            [tmp_path / "phone.png", Image.open(tmp_path / "phone.png"), same, other]
        )
        assert by_path.tolist() == by_object.tolist() == wanted.tolist() != unwanted.tolist()
        (shown,) = kilonet_json("predict", run, tmp_path / "phone.png", "--device", "cpu")
        assert shown["top"][0]["probability"] == pytest.approx(wanted.max(), abs=1e-6)


def test_the_published_recipes_follow_torchvision_and_the_others_a_viewer():
    for name, path in shipped_recipes().items():
        is_published = "Published:" in path.read_text()
        assert load_blueprint(name).recipe.decoding == ("torchvision" if is_published else "viewer"), name
