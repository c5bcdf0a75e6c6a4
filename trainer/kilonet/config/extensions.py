"""The recipe keys that reach outside the recipe: the user's own functions, a teacher, trackers and further data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from kilonet.config.section import InactiveKey, NonNegative, Positive, PositiveFraction, Section
from kilonet.errors import suggestion
from kilonet.user_code.references import is_object_label, split_reference

BUILT_IN_LOSSES = ("model", "bce")
# The keys whose values are FILE.py:NAME.
CODE_KEYS = ("loss", "augment.custom", "callbacks")

_SET_NAME = re.compile(r"[\w-]{1,64}")


def is_path_key(key: str) -> bool:
    return key == "distill.teacher" or key.startswith("val_sets.")


def reaches_outside(key: str, value: object) -> bool:
    """Whether the key names code, another model, data or a tracker."""
    if key == "loss":
        return value not in BUILT_IN_LOSSES
    return key in CODE_KEYS or key.partition(".")[0] in ("model", "distill", "val_sets", "track")


def with_absolute_paths(key: str, value: Any, folder: Path) -> Any:
    """A key's value with its paths made absolute, so that a stored recipe finds them from any folder."""

    def absolute(path: str | Path) -> str:
        return os.path.abspath(folder / os.path.expanduser(path))  # noqa: PTH100, PTH111  (pathlib's keep "..", or raise)

    if key == "callbacks" and isinstance(value, list | tuple):
        return [with_absolute_paths(key, item, folder) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key in CODE_KEYS and (parts := split_reference(value)):
        return f"{absolute(parts[0])}:{parts[1]}"
    return absolute(value) if is_path_key(key) and not value.startswith("hf:") else value


def _checked_reference(text: str) -> str:
    if not split_reference(text):
        raise ValueError("should be FILE.py:NAME, which is a Python file and a name that it defines")
    return text


def _checked_loss(text: str) -> str:
    if text not in BUILT_IN_LOSSES and not split_reference(text) and not is_object_label(text):
        hint = suggestion(text, BUILT_IN_LOSSES, otherwise="write model, bce, or FILE.py:NAME for your own function")
        raise ValueError(f"'{text}' is not known; {hint}")
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _tracker_names(value: Any) -> Any:
    names = value.split(",") if isinstance(value, str) else value
    return list(dict.fromkeys(str(name).strip().lower() for name in names)) if isinstance(names, list) else names


def _named_sets(sets: Any) -> Any:
    if not isinstance(sets, dict):
        return sets
    for name in sets:
        if not _SET_NAME.fullmatch(str(name)):
            raise ValueError(f"'{name}' should be a name of up to 64 letters, digits, - and _")
    return {str(name): path for name, path in sets.items() if path is not None}


def _checked_class_weights(value: Any) -> Any:
    """Refuses here what pydantic would refuse once for each form."""
    if value is None or value == "balanced":
        return value
    if not isinstance(value, list | tuple | dict) or not value:
        raise ValueError("should be balanced, a list with a number for each class, or a mapping such as {cat: 2}")
    for weight in value.values() if isinstance(value, dict) else value:
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < 1e30:
            raise ValueError(f"{weight!r} should be a number that is not negative")
    return {str(name): weight for name, weight in value.items()} if isinstance(value, dict) else value


Reference = Annotated[str, AfterValidator(_checked_reference)]
References = Annotated[tuple[Reference, ...], BeforeValidator(_as_list)]
LossName = Annotated[str, AfterValidator(_checked_loss)]
Trackers = Annotated[tuple[Literal["wandb", "mlflow"], ...], BeforeValidator(_tracker_names)]
ValidationSets = Annotated[dict[str, str], BeforeValidator(_named_sets)]
ClassWeights = Annotated[
    Literal["balanced"] | tuple[NonNegative, ...] | dict[str, NonNegative] | None,
    BeforeValidator(_checked_class_weights),
]


class Distill(Section):
    """Knowledge distillation (Hinton et al. 2015): the loss is (1 - weight) * loss + weight * temperature^2 * KL."""

    teacher: str | None = None
    which: Literal["latest", "best", "ema"] = "latest"
    weight: PositiveFraction = 0.5
    temperature: Positive = 1.0

    def inactive_keys(self) -> Iterator[InactiveKey]:
        if self.teacher is None:
            for key in ("which", "weight", "temperature"):
                yield InactiveKey(key, ("teacher",), "a distill.teacher")
