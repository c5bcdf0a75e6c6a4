"""`augment.custom`: the user's function between the crop and the effects."""

import random
import re

import numpy as np
import pytest

from kilonet import InputError
from kilonet.backends.base import as_host_array
from kilonet.backends.selection import open_backend
from kilonet.config.recipe import Recipe
from kilonet.images.deferred import deferrable
from kilonet.images.transforms import CropWithEffects
from kilonet.user_code import capture
from kilonet_workers.data.discovery import open_splits
from kilonet_workers.data.loading.loader import Loader, row_bytes
from kilonet_workers.data.sampling import sample_training_batches, sample_validation_batches
from tests.support.commands import assert_same_run, in_this_process, kilonet, refusal, success
from tests.support.datasets import write_folders

MINE = """\
import itertools, random
import numpy as np
from PIL import Image, ImageOps

def invert(image, rng):
    return ImageOps.invert(image)

def stamp(image, rng):
    image.load()[0, 0] = int(rng.integers(256)), random.randrange(256), np.random.randint(256)
    return image

def unseeded(image, rng):
    return image.rotate(np.random.default_rng().uniform(0, 360))

calls = itertools.count()
def tires(image, rng):
    if next(calls) > 20:
        raise OSError("image file is truncated")
    return image
"""
EFFECTS = {"rotate": 20, "rand_magnitude": 7, "erase": 0.5}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("custom"), train=(4, 4, 4))


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def loaded(folders, reference, *, workers=0, backend=None, **keys):
    """The images of four updates, and then of the validation split."""
    recipe = Recipe(model="", image_size=12, batch=6, micro_batch=6, **keys)
    train, val = (open_splits(folders)[0][name] for name in ("train", "val"))
    pipeline = backend and backend.image_pipeline(6, deferrable(recipe.crops))
    with Loader(6, row_bytes(recipe.crops, gpu_transforms=bool(backend)), workers, pipeline) as loader:
        assert not loader.use_custom(reference and capture(reference), train, recipe.training_crop)
        streams = (
            loader.stream(train, recipe.crops[0], sample_training_batches(recipe, train.labels, range(1, 5), 0, 1)),
            loader.stream(val, recipe.crops[1], sample_validation_batches(6, 6, 0, 1)),
        )
        return [[as_host_array(batch.images).copy() for batch in stream] for stream in streams]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"start_size": 6, "grow_step": 2, "epochs": 2, "grow_epochs": (0, 1)},
        {"augment": {"name": "darknet", "hue": 0.1}},
        {"augment": {"name": "darknet"}, "interpolation": "darknet", "channels": 1, "image_width": 16},
    ],
)
def test_it_gets_each_training_crop_and_no_validation_image(folders, mine, keys):
    (train, val), (plain_train, plain_val) = (loaded(folders, name, **keys) for name in (f"{mine}:invert", None))
    np.testing.assert_equal((train, val), ([255 - batch for batch in plain_train], plain_val))


def test_the_effects_come_after_it(folders, mine):
    recipe = Recipe(model="", image_size=12, batch=6, micro_batch=6, augment=EFFECTS)
    assert isinstance(recipe.training_crop, CropWithEffects)
    keys = next(sample_training_batches(recipe, np.zeros(12, int), range(1, 2), 0, 1)).augment_keys.tolist()
    plain, found = loaded(folders, None)[0][0], loaded(folders, f"{mine}:invert", augment=EFFECTS)[0][0]
    np.testing.assert_equal(list(found), list(map(recipe.training_crop.effects, 255 - plain, keys)))


def test_every_generator_is_keyed_to_the_sample_and_the_callers_are_left_alone(folders, mine):
    before = random.getstate(), np.random.get_state()
    alone, shared = (loaded(folders, f"{mine}:stamp", workers=count, augment={"repeats": 2}) for count in (0, 2))
    np.testing.assert_equal(alone, shared)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    other_seed = loaded(folders, f"{mine}:stamp", seed=1)
    drawn = np.concatenate([*alone[0], *other_seed[0]])[:, 0, 0]
    assert all(len(set(column)) > 36 for column in drawn.T) and len(set(map(bytes, drawn))) == 48
    assert np.abs(np.corrcoef(drawn.T) - np.eye(3)).max() < 0.5


def test_a_gpu_gives_the_same_bytes(folders, mine):
    backend = open_backend("cuda-emu", "bf16")
    on_gpu, on_host = (loaded(folders, f"{mine}:stamp", backend=own, augment=EFFECTS) for own in (backend, None))
    np.testing.assert_equal(on_gpu, on_host)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(image, rng):\n    image.rotate(9)", "mine.py:f: should return a Pillow image, but returned nothing"),
        ("import numpy\nf = lambda image, rng: numpy.array(image)", "Image.fromarray"),
        ("f = lambda image, rng: image.convert('L')", r"mode RGB, not L; end with \.convert\('RGB'\)"),
        ("f = lambda image, rng: image.resize((5, 7))", "size of 12 x 12, but returned 5 x 7"),
        ("f = lambda image: image", r"mine.py:f: should be a function that takes \(image, rng\)"),
        ("f = 3", "should be a function"),
        ("def f(image, rng):\n    return image.blur()", r"mine.py, line 2: AttributeError.*augmenting .*00\.JPEG"),
        ("import sys\ndef f(image, rng):\n    sys.exit(0)", "mine.py, line 3: SystemExit"),
        (
            "from kilonet.images.decoding import decode\ndef f(image, rng):\n    return decode(b'', 'x', 'viewer')",
            "mine.py, line 3: x: ",
        ),
    ],
)
def test_a_mistake_is_named(folders, mine, code, message):
    mine.write_text(code)
    with pytest.raises(InputError, match=message):
        loaded(folders, f"{mine}:f")


def test_a_mistake_shows_before_the_run_begins(folders, recipe, run, mine):
    train = "train", recipe, "--data", folders, "--out", run, "--device", "cpu", "--workers", 1
    assert "should be FILE.py:NAME" in refusal(*train, "augment.custom=blur")
    assert "did you mean 'invert'" in refusal(*train, f"augment.custom={mine}:inverd")
    assert not run.exists()


def test_bench_runs_it_and_warns_of_a_generator_that_is_not_seeded(folders, mine):
    (recipe := mine.with_name("recipe.yaml")).write_text("model: resnet18\naugment: {custom: mine.py:unseeded}")
    done = in_this_process("bench", "loader", folders, "--recipe", recipe, "--image-size", 16, "--seconds", 0)
    assert done.returncode == 0 and "mine.py:unseeded gives different results" in done.stderr


@pytest.mark.slow
def test_a_run_is_the_same_across_ranks_and_a_resume_and_replays(tmp_path, folders, recipe, run, mine):
    train = "train", recipe, "--data", folders, "--device", "cpu", f"augment.custom={mine}:stamp", "epochs=3"
    success(*train, "--out", tmp_path / "whole", "--workers", 0)
    success(*train, "--out", run, "--workers", 1, "--stop-after", 1)
    mine.unlink()
    kilonet("resume", run, "-n", 2, "--workers", 1)
    assert_same_run(run, tmp_path / "whole")
    assert "confirmed, bit for bit" in success("replay", run, "--step", 2, "--workers", 0)


@pytest.mark.slow
def test_an_error_in_the_middle_ends_all_ranks_and_is_no_bad_image(folders, recipe, run, mine):
    options = "--data", folders, "--out", run, "--device", "cpu", "--workers", 1, "-n", 2
    done = kilonet("train", recipe, *options, f"augment.custom={mine}:tires", "epochs=9", "max_bad_share=0.9", status=2)
    assert re.search(r"mine\.py, line 18: OSError: image file is truncated \(while augmenting .*JPEG\)", done.stderr)
    assert "Traceback" not in done.stderr
