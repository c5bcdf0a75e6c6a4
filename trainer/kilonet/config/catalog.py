"""Finds the recipes and models that ship in cfg/."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds cfg/ inside the package; a checkout keeps it at the top.
_ROOT = _PACKAGE / "cfg" if (_PACKAGE / "cfg").is_dir() else _PACKAGE.parents[1] / "cfg"

IMAGENET_CLASS_LIST = _ROOT / "imagenet-classes.txt"


@cache
def shipped_recipes() -> Mapping[str, Path]:
    """The files of the recipes that come with kilonet, by name."""
    return {path.stem: path.resolve() for path in _ROOT.glob("*.yaml")}


def shipped_models() -> dict[str, Path]:
    """The files of the YAML models that come with kilonet, by name."""
    return {path.stem: path for path in (_ROOT / "models").glob("*.yaml")}
