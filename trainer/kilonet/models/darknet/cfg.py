"""A whole cfg: a recipe and a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kilonet.errors import InputError
from kilonet.layers import Layer, Route
from kilonet.models.darknet.sections import FileKeys, layer_of
from kilonet.models.darknet.syntax import MAX_BYTES, Option, Options, Warnings, parse_sections
from kilonet.models.definitions import MAX_LAYERS
from kilonet.text import read_limited

_MAX_ROUTED = 4 * MAX_LAYERS


@dataclass(frozen=True)
class Cfg:
    net: Options
    layers: tuple[Layer, ...]
    places: tuple[str, ...]  # of each layer
    file_keys: tuple[FileKeys, ...]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.net.warnings))


def is_cfg(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".cfg"


def read_cfg(path: Path, net_overrides: Mapping[str, str] | None = None) -> Cfg:
    cfg = parse_cfg(read_limited(path, MAX_BYTES, "a cfg"), str(path))
    cfg.net.given.update({key: Option(text, "command line") for key, text in (net_overrides or {}).items()})
    return cfg


def parse_cfg(content: bytes, name: str) -> Cfg:
    sections = parse_sections(content, name, Warnings())
    if not sections or sections[0].name not in ("net", "network"):
        raise InputError(f"{sections[0].place if sections else name}: a cfg should begin with [net]")
    net, *others = sections
    if not 0 < len(others) <= MAX_LAYERS:
        raise InputError(f"{name}: has {len(others)} layers, and should have from 1 to {MAX_LAYERS}")
    layers, file_keys = zip(*map(layer_of, others), strict=True)
    if sum(len(layer.layers) for layer in layers if isinstance(layer, Route)) > _MAX_ROUTED:
        raise InputError(f"{name}: its routes name more than {_MAX_ROUTED} layers in all, which is the limit")
    return Cfg(net, layers, tuple(section.place for section in others), file_keys)
