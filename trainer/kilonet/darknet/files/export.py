"""Writes NAME.weights, with NAME.cfg and the class names beside it."""

import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from kilonet.darknet.cfg.net import COUNTS, MIXES, NUMBERS
from kilonet.darknet.cfg.parser import parse_cfg, read_cfg
from kilonet.darknet.files.translation import Keys, Section, Translation
from kilonet.darknet.files.weights import encoded_weights
from kilonet.errors import InputError
from kilonet.formats.files import Pieces, encoded_class_names, index_names
from kilonet.formats.outputs import Outputs, first_bytes
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.ops.local_response import LocalResponseFunction

_MARK = "# Written by kilonet, which writes over this file and its lists for as long as this line stands.\n"
_CHECKSUMS = "# CRC-32 of the weights and lists: "
_CHUNK_BYTES = 1 << 20
_SHAPE_KEYS = ("height", "width", "channels")


def export_darknet(path: Path, snapshot: Snapshot, outputs: Outputs) -> list[Path]:
    """Writes the weights, the cfg and the lists of names, and returns the files that it wrote.

    A cfg or list that the user wrote is left untouched if it is equivalent.
    """
    _check_same_function(snapshot)
    translation, cfg_path = Translation(snapshot.network, snapshot.weights), path.with_suffix(".cfg")
    weights = encoded_weights(translation.arrays, snapshot.images_seen)
    is_named = snapshot.class_names != index_names(snapshot.network.classes)
    lists = {".labels": snapshot.class_names if is_named else (), ".names": snapshot.display_names}
    files: dict[Path, Pieces | None] = {path: weights}
    is_earlier = partial(_is_earlier, cfg_path)

    def add(file: Path, text: str) -> None:
        is_replaceable = file.is_file() and is_earlier(file) and not outputs.is_input(file)
        if is_replaceable or (text and not (file.is_file() and _is_equivalent(file, text))):
            # An earlier export's list must go even if this has none, or it would name the wrong classes.
            files[file] = [text.encode(errors="surrogateescape")] if text else None

    for suffix, names in lists.items():
        add(path.with_suffix(suffix), encoded_class_names(names, path.with_suffix(suffix)).decode())
    checksums = " ".join(_crc(pieces) for pieces in files.values() if pieces)
    about = f"# The weights are those of {snapshot.description}.\n{_CHECKSUMS}{checksums}\n"
    sections = [Section("net", _net_keys(snapshot)), *translation.sections]
    add(cfg_path, _MARK + about + "".join(map(_as_text, sections)))
    outputs.write(files, is_earlier)
    return [file for file, pieces in files.items() if pieces]


def _check_same_function(snapshot: Snapshot) -> None:
    """Refuses a model for which Darknet would compute other outputs."""
    network, problem = snapshot.network, None
    # Only a .weights file brings a count of images. Such weights go back to Darknet as they were.
    came_from_darknet = snapshot.images_counted is not None
    if network.preprocessing.flip:
        problem = "Darknet does not average the mirror in, as val_flip does"
    elif network.definition.indexed(LocalResponseFunction) and not came_from_darknet:
        problem = "Darknet's [normalization] leaves a channel out of its sums"
    if problem:
        raise InputError(f"{network.source}: {problem}, so its outputs would differ; export it as .onnx")


def _is_earlier(cfg: Path, path: Path) -> bool:
    """Whether a file belongs to an earlier export: its cfg has kilonet's mark, and lists the file's checksum.

    The checksum shows that neither Darknet nor the user has written the file since.
    """
    if not cfg.is_file() or not (header := first_bytes(cfg).decode(errors="replace")).startswith(_MARK):
        return False
    if path.samefile(cfg):
        return True
    with path.open("rb") as file:
        return _crc(iter(partial(file.read, _CHUNK_BYTES), b"")) in header.partition(_CHECKSUMS)[2].partition("\n")[0]


def _crc(pieces: Iterable[bytes | memoryview]) -> str:
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return f"{value:08x}"


def _is_equivalent(path: Path, text: str) -> bool:
    """Whether an existing cfg defines the same network as `text`, or an existing list has the same names."""
    if path.suffix != ".cfg":
        return path.read_bytes().split() == text.encode(errors="surrogateescape").split()
    try:
        cfgs, name = (read_cfg(path), parse_cfg(text.encode(), str(path))), str(path)
        own_shape, shape = (tuple(cfg.net.integer(key, 0) for key in _SHAPE_KEYS) for cfg in cfgs)
        if own_shape != shape or cfgs[0].file_keys != cfgs[1].file_keys:
            return False
        # Unlike its layers, a cfg's graph is the same whether a route counts from the first layer or back from itself.
        own, written = (cfg.define(name, shape, cfg.own_classes(name, shape)) for cfg in cfgs)
    except InputError:
        return False
    return own == written


def _net_keys(snapshot: Snapshot) -> Keys:
    """The snapshot's recipe as the keys of a [net] section."""
    recipe, classes = snapshot.recipe, snapshot.network.classes
    keys: Keys = {"batch": recipe.batch, "subdivisions": recipe.micro_batches}
    keys |= zip(_SHAPE_KEYS, snapshot.network.preprocessing.shape, strict=True)
    if (images := snapshot.network.preprocessing).interpolation != "darknet":
        keys |= {"interpolation": images.interpolation, "val_resize": images.resize}
    keys["val_stretch"] = images.stretch or None
    keys["decoding"] = None if images.decoding == "viewer" else images.decoding
    # Darknet has none of kilonet's own schedules and crops.
    foreign = tuple(f"{name}." for name in ("schedule", "augment") if getattr(recipe, name).name != "darknet")
    active = {key: value for key, value in recipe.active_keys().items() if not key.startswith(foreign)}
    others = COUNTS | {name: f"schedule.{name}" for name in ("policy", "steps", "scales")}
    others["learning_rate_min"] = "schedule.min_lr"
    with_defaults = NUMBERS | {darknet_key: (key, None) for darknet_key, key in others.items()}
    for darknet_key, (key, default) in with_defaults.items():
        keys[darknet_key] = None if active.get(key) == default else active.get(key)
    keys["learning_rate"] = recipe.peak_lr
    if (optimizer := recipe.optimizer).name == "adam":
        epsilon = (optimizer.epsilon or 1e-8) * recipe.batch
        keys |= {"adam": 1} | dict(zip(("B1", "B2", "eps"), (*optimizer.betas, epsilon), strict=True))
    keys |= {key: 1 for key in MIXES if getattr(recipe.augment, key)}
    if snapshot.steps_per_epoch:
        keys["max_batches"] = recipe.total_steps(snapshot.steps_per_epoch)
    smoothing = round(recipe.label_smoothing * (classes - 1) / classes, 12)
    return keys | {"label_smooth_eps": smoothing or None, "flip": None if recipe.augment.flip else 0}


def _as_text(section: Section) -> str:
    lines = (f"{key}={_value_as_text(value)}\n" for key, value in section.keys.items() if value is not None)
    return f"\n[{section.name}]\n{''.join(lines)}"


def _value_as_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_value_as_text, value))
    return str(int(value) if isinstance(value, bool) else value)
