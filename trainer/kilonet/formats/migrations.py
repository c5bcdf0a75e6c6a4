"""Upgrades what an earlier release stored to the current format, one version at a time.

Each step takes and returns plain values, and spells out all that it knows of its two versions. It never uses the
current classes, so their defaults may change. Any change to a default, a key or a meaning appends a step here.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from kilonet.errors import InputError

Stored = dict[str, Any]
Step = Callable[[Stored], Stored]

VERSION_KEY = "format_version"
CHECKPOINT_VERSION_KEY = "kilonet_format_version"

# Recipes of version 1 carry no number. The first of them had these keys, and later ones gained those below.
_FIRST_RECIPE_KEYS = {
    *("model", "image_size", "val_resize", "epochs", "batch", "micro_batch", "seed", "label_smoothing"),
    *("optimizer", "schedule", "augment", "precision", "reduce", "log_every", "checkpoint_every"),
}
_FIRST_SCHEDULE_KEYS = {"name", "warmup_epochs", "milestones", "factor", "power"}
_GAINED_IN_RECIPE_1: Stored = {
    **dict.fromkeys(("image_width", "start_size", "grow_epochs", "val_size", "max_batches", "bce_threshold", "freeze")),
    **{"channels": 3, "grow_step": 32, "val_flip": False, "interpolation": "bilinear", "holdout": 0.0, "loss": "model"},
    **{"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "stochastic_depth": 0.0, "blurpool": False},
    **{"zero_init": True, "ema_decay": 0.0, "statistics_momentum": 0.1, "fusion": True, "max_bad_share": 0.01},
    **{"validate_every": 1, "checkpoint_minutes": 10.0, "keep_checkpoints": 3},
    "optimizer": {"base_batch": None, "decay_all": False, "clip_norm": None},
    "schedule": {"warmup_start": None},
    "augment": {
        **{"name": "resized_crop", "reduced_decoding": True, "rand_magnitude": 0.0, "trivial": False},
        **{"color_jitter": 0.0, "erase": 0.0, "mixup": 0.0, "cutmix": 0.0, "repeats": 1},
    },
}
# Version 1 listed these under every name. Only the names given here used them.
_OWNERS_IN_RECIPE_1: dict[str, dict[tuple[str, ...], tuple[str, ...]]] = {
    "optimizer": {
        ("momentum", "nesterov"): ("sgd", "lars"),
        ("trust",): ("lars",),
        ("betas",): ("adamw", "lamb"),
        ("epsilon",): ("lars", "adamw", "lamb"),
    },
    "schedule": {
        ("milestones", "factor"): ("step",),
        ("power",): ("polynomial", "darknet"),
        ("policy", "burn_in", "step", "scale", "steps", "scales", "gamma", "cycle", "cycle_factor"): ("darknet",),
    },
    "augment": {
        ("crop_scale", "crop_ratio", "reduced_decoding"): ("resized_crop",),
        ("min_crop", "max_crop", "angle", "aspect", "hue", "saturation", "exposure"): ("darknet",),
    },
}
_FUSIONS_IN_RECIPE_3 = (
    *("activations", "masks", "backward_sums", "pooling"),
    *("shortcuts", "prologues", "statistics", "stem"),
)
FUSIONS_GAINED_IN_RECIPE_4 = ("tokens", "residuals", "epilogues", "biases")


def _recipe_1_to_2(old: Stored) -> Stored:
    new = _GAINED_IN_RECIPE_1 | old
    new.update(sampling="shuffle", fit_classifier=False, freeze_statistics=False)
    for section, owners in _OWNERS_IN_RECIPE_1.items():
        keys = _GAINED_IN_RECIPE_1[section] | old[section]
        unused = {key for group, names in owners.items() if keys.get("name") not in names for key in group}
        new[section] = {key: value for key, value in keys.items() if key not in unused}
    if new["schedule"].get("policy") != "sgdr":  # no other had a floor
        new["schedule"] = new["schedule"] | {"min_lr": None}
    if new["schedule"]["name"] == "constant":
        del new["schedule"]["min_lr"]
    if new["start_size"] and new["max_batches"] and new["grow_epochs"] is None:
        new["grow_epochs"] = [0, new["epochs"] - 1]  # growth went by epochs, which max_batches replaced elsewhere
    new["val_stretch"] = new["image_width"] not in (None, new["image_size"])
    if new["val_stretch"]:
        for key, widths in (("min_crop", 1), ("max_crop", 2)):
            new["augment"][key] = new["augment"].get(key) or widths * new["image_width"]
    return new


def _recipe_2_to_3(old: Stored) -> Stored:
    return old | {"decoding": "unscaled"}


def _recipe_3_to_4(old: Stored) -> Stored:
    fusion = old.get("fusion", True)
    if isinstance(fusion, bool):
        fusion = dict.fromkeys(_FUSIONS_IN_RECIPE_3, fusion)
    new = old | {"fusion": dict.fromkeys(FUSIONS_GAINED_IN_RECIPE_4, False) | fusion}
    return {"gradient_bits": 40} | new if old.get("reduce", "exact") == "exact" else new


def _checkpoint_1_to_2(old: Stored) -> Stored:
    return old | {"data": json.dumps({"names_digest": old["data_digest"]}), "environment": "{}"}


def _checkpoint_2_to_3(old: Stored) -> Stored:
    return {"display_names": "[]", "seen": "null"} | old


def _checkpoint_3_to_4(old: Stored) -> Stored:
    preprocessing = json.loads(old["preprocessing"])
    stretched = preprocessing | {"stretch": preprocessing.get("width") is not None}
    return old | {"preprocessing": json.dumps(stretched), "score": "null"}


def _checkpoint_4_to_5(old: Stored) -> Stored:
    preprocessing = json.loads(old["preprocessing"]) | {"decoding": "unscaled"}
    return old | {
        "preprocessing": json.dumps(preprocessing),
        "data": json.dumps(json.loads(old["data"]) | {"held_out": ""}),
    }


def _checkpoint_5_to_6(old: Stored) -> Stored:
    """The graph may be given as a list of layers, which is then built as a YAML model's is."""
    return {"graph" if key == "layers" else key: value for key, value in old.items()}


def _checkpoint_6_to_7(old: Stored) -> Stored:
    return old | {"loss": "null", "teacher_checksum": "null", "code": "{}"}


def _run_1_to_2(old: Stored) -> Stored:
    return old | {"data": None, "first_step": 0}


def _run_2_to_3(old: Stored) -> Stored:
    return old | {"began": None, "validation_set": None}


def _run_3_to_4(old: Stored) -> Stored:
    return old | {"val": None}


def _run_4_to_5(old: Stored) -> Stored:
    return old | {"job": None, "has_saved": None}


def _pack_1_to_2(old: Stored) -> Stored:
    return old | {"decoding": "unscaled"}


_PACK_STEPS = (_pack_1_to_2,)
_RECIPE_STEPS = _recipe_1_to_2, _recipe_2_to_3, _recipe_3_to_4
_CHECKPOINT_STEPS = (
    _checkpoint_1_to_2,
    _checkpoint_2_to_3,
    _checkpoint_3_to_4,
    _checkpoint_4_to_5,
    _checkpoint_5_to_6,
    _checkpoint_6_to_7,
)
_RUN_STEPS = _run_1_to_2, _run_2_to_3, _run_3_to_4, _run_4_to_5

RECIPE_VERSION, CHECKPOINT_VERSION, RUN_VERSION, PACK_VERSION = (
    len(steps) + 1 for steps in (_RECIPE_STEPS, _CHECKPOINT_STEPS, _RUN_STEPS, _PACK_STEPS)
)


class NewerFormatError(InputError):
    """A file needs a newer kilonet. Nothing is wrong with it, so it must never be treated as damaged."""


def is_recipe_of_version_1(keys: Stored) -> bool:
    """Whether the keys are a version 1 config.yaml, which unlike a hand-written recipe lists every key."""
    if keys.keys() & {VERSION_KEY, "extends"} or not keys.keys() >= _FIRST_RECIPE_KEYS:
        return False
    has_sections = all(isinstance(keys[section], dict) for section in _OWNERS_IN_RECIPE_1)
    return has_sections and keys["schedule"].keys() >= _FIRST_SCHEDULE_KEYS


def current_recipe(stored: Stored, origin: str) -> Stored:
    return _migrated({VERSION_KEY: 1} | stored, VERSION_KEY, _RECIPE_STEPS, origin)


def current_checkpoint(metadata: Stored, origin: str) -> Stored:
    """Upgrades a checkpoint's metadata, except for the recipe in it, which has its own version."""
    return _migrated(metadata, CHECKPOINT_VERSION_KEY, _CHECKPOINT_STEPS, origin)


def current_run(marker: Stored, origin: str) -> Stored:
    return _migrated(marker, VERSION_KEY, _RUN_STEPS, origin)


def current_pack(plan: Stored, origin: str) -> Stored:
    return _migrated(plan, VERSION_KEY, _PACK_STEPS, origin)


def known_version(version: object, latest: int, origin: str) -> int:
    """Parses a stored version number. Raises NewerFormatError if it is not from 1 to `latest`."""
    if str(version) not in map(str, range(1, latest + 1)):
        raise NewerFormatError(f"{origin}: has format version {str(version)[:20]}, so it needs a newer kilonet")
    return int(str(version))


def _migrated(stored: Stored, version_key: str, steps: Sequence[Step], origin: str) -> Stored:
    """Applies the steps that follow the stored version, and removes the version key."""
    for step in steps[known_version(stored[version_key], len(steps) + 1, origin) - 1 :]:
        stored = step(stored)
    return {key: value for key, value in stored.items() if key != version_key}
