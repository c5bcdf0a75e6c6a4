"""Parses a whole cfg, which holds both a recipe and a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kilonet.darknet.cfg.sections import FileKeys, kind_of, layer_of
from kilonet.darknet.cfg.syntax import MAX_BYTES, Options, parse_sections
from kilonet.errors import InputError, RecipeProblem
from kilonet.host.text import read_limited
from kilonet.layers import Route
from kilonet.layers.layer_list import MAX_LAYERS, LayerList

_MAX_ROUTED = 4 * MAX_LAYERS


@dataclass(frozen=True, kw_only=True)
class Cfg(LayerList):
    """A parsed cfg: its sections, and one of kilonet's layers for each section after [net]."""

    sections: tuple[Options, ...]
    file_keys: tuple[FileKeys, ...]

    @property
    def net(self) -> Options:
        return self.sections[0]

    @property
    def problems(self) -> list[RecipeProblem]:
        """The problems in its sections. Those of [net] appear only once `NetRecipe` has read it."""
        return [problem for section in self.sections for problem in section.problems]

    def own_classes(self, name: str, image_shape: tuple[int, ...]) -> int:
        return self.output_size(name, image_shape)


def is_cfg(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".cfg"


def is_layer_override(key: str) -> bool:
    """Whether an override's key is one such as crop.shift, which changes that key in every [crop] that has it."""
    return "." in key and kind_of(key.partition(".")[0]) is not None


def read_cfg(path: Path, overrides: Mapping[str, str] | None = None) -> Cfg:
    return parse_cfg(read_limited(path, MAX_BYTES, "a cfg"), str(path), overrides)


def parse_cfg(content: bytes, name: str, overrides: Mapping[str, str] | None = None) -> Cfg:
    """Parses a cfg's content. Each override is a key of [net], or SECTION.KEY, with its text."""
    sections = parse_sections(content, name)
    if not sections or sections[0].name not in ("net", "network"):
        raise InputError(f"{sections[0].location if sections else name}: a cfg should begin with [net]")
    net, *others = sections
    if not 0 < len(others) <= MAX_LAYERS:
        raise InputError(f"{name}: has {len(others)} layers, and should have from 1 to {MAX_LAYERS}")
    for path, text in (overrides or {}).items():
        kind, _, key = path.rpartition(".")
        changed = [net]
        if kind:
            changed = [other for other in others if kind_of(other.name) == kind_of(kind) and key in other.given]
        if not changed:
            raise InputError(f"command line: {path}: {name} has no [{kind}] that sets {key}")
        for section in changed:
            section.override(key, text)
    layers, file_keys = zip(*map(layer_of, others), strict=True)
    if sum(len(layer.layers) for layer in layers if isinstance(layer, Route)) > _MAX_ROUTED:
        raise InputError(f"{name}: its routes name more than {_MAX_ROUTED} layers in all, which is the limit")
    locations = tuple(section.location for section in others)
    return Cfg(layers, locations, sections=tuple(sections), file_keys=file_keys)
