"""Writes NAME.weights, with NAME.cfg and the class names beside it."""

import warnings
from functools import reduce
from pathlib import Path

from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.darknet.translation import Keys, Section, Translation
from kilonet.formats.darknet.weights import write_weights
from kilonet.formats.files import index_names, publish
from kilonet.formats.snapshot import Snapshot
from kilonet.models.darknet.cfg import Cfg, parse_cfg, read_cfg
from kilonet.models.darknet.net import COUNTS, MIXES, NUMBERS

_MARK = "# Written by kilonet, which writes over this file and its lists for as long as this line stands.\n"


def export_darknet(path: Path, snapshot: Snapshot) -> list[Path]:
    """A user's own files are never written over."""
    translation, cfg_path = Translation(snapshot.network, snapshot.weights), path.with_suffix(".cfg")
    sections = [Section("net", _net_keys(snapshot)), *translation.sections]
    files = {cfg_path: _MARK + "".join(map(_as_text, sections))}
    if snapshot.class_names != index_names(snapshot.network.classes):
        files[path.with_suffix(".labels")] = _as_lines(snapshot.class_names)
    if snapshot.display_names:
        files[path.with_suffix(".names")] = _as_lines(snapshot.display_names)
    if not (cfg_path.is_file() and cfg_path.read_bytes().startswith(_MARK.encode())):
        for existing in list(filter(Path.exists, files)):
            if not _says_the_same(existing, files.pop(existing)):
                raise InputError(f"{existing}: does not go with these weights, and would be lost; choose another name")
    if snapshot.network.preprocessing.interpolation != "darknet":
        warnings.warn("Darknet resizes and crops in its own way, so its accuracy will differ a little", stacklevel=1)
    if any(section.name == "normalization" for section in sections):
        warnings.warn("Darknet's [normalization] drops a channel from its sums, so its outputs differ", stacklevel=1)
    write_weights(path, translation.arrays, snapshot.images_seen)
    for own, text in files.items():
        publish(own, text.encode(errors="surrogateescape"))
    return [path, *files]


def _says_the_same(path: Path, text: str) -> bool:
    def network(cfg: Cfg) -> object:
        return cfg.layers, cfg.file_keys, [cfg.net.integer(key, 0) for key in ("height", "width", "channels")]

    if path.suffix != ".cfg":
        return path.read_bytes().split() == text.encode(errors="surrogateescape").split()
    try:
        return network(read_cfg(path)) == network(parse_cfg(text.encode(), str(path)))
    except InputError:
        return False


def _net_keys(snapshot: Snapshot) -> Keys:
    recipe, classes = snapshot.recipe, snapshot.network.classes
    keys: Keys = {"batch": recipe.batch, "subdivisions": recipe.micro_batches}
    keys |= zip(("height", "width", "channels"), snapshot.network.preprocessing.shape, strict=True)
    # Darknet has none of kilonet's own schedules and crops.
    foreign = tuple(f"{name}." for name in ("schedule", "augment") if getattr(recipe, name).name != "darknet")
    for darknet_key, (key, default) in (NUMBERS | {own: (key, 0) for own, key in COUNTS.items()}).items():
        if not key.startswith(foreign) and (value := _value(recipe, key)) not in (default, None):
            keys[darknet_key] = value
    if (schedule := recipe.schedule).name == "darknet":
        keys |= {"policy": schedule.policy, "steps": schedule.steps or None, "scales": schedule.scales or None}
    keys |= {key: 1 for key in MIXES if getattr(recipe.augment, key)}
    if snapshot.steps_per_epoch:
        keys["max_batches"] = recipe.total_steps(snapshot.steps_per_epoch)
    smoothing = round(recipe.label_smoothing * (classes - 1) / classes, 12)
    return keys | {"label_smooth_eps": smoothing or None, "flip": None if recipe.augment.flip else 0}


def _value(recipe: Recipe, key: str) -> object:
    return reduce(getattr, key.split("."), recipe)


def _as_text(section: Section) -> str:
    def spelt(value: object) -> str:
        return (
            ",".join(map(spelt, value))
            if isinstance(value, tuple)
            else str(+value if isinstance(value, bool) else value)
        )

    lines = (f"{key}={spelt(value)}\n" for key, value in section.keys.items() if value is not None)
    return f"\n[{section.name}]\n{''.join(lines)}"


def _as_lines(names: tuple[str, ...]) -> str:
    return "".join(" ".join(name.splitlines()) + "\n" for name in names)
