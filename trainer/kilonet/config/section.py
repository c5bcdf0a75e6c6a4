"""The base class and the number types of everything that users write in YAML."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from kilonet.errors import suggestion


class InactiveKey(NamedTuple):
    """A key that has no effect, because of the values of the keys in `causes`."""

    key: str
    causes: tuple[str, ...]
    requirement: str  # for the message: the setting that would give it an effect
    neutral_values: tuple[object, ...] = ()  # accepted all the same, as they ask for what happens anyway


class Section(BaseModel):
    """A group of YAML keys as an immutable pydantic model. An unknown key is refused with a spelling suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True, defer_build=True)
    # Keys that change nothing at 1. With that value they are accepted even where another `name` is selected.
    multiplier_keys: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in keys:
                if key not in known and key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggestion(str(key), known)}
                    raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
            # A key that is off by default, as 0, false or empty, may also be given as none.
            off = {name for name, field in cls.model_fields.items() if field.default in (0, (), (0, 0, 0, 0))}
            return {key: value for key, value in keys.items() if value is not None or key not in off}
        return keys

    def inactive_keys(self) -> Iterator[InactiveKey]:
        """Yields the keys of this section that its other keys leave without effect."""
        yield from ()


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _read_number(value: Any) -> Any:
    """Accepts a fraction such as 3/4 as well as a number, but not a boolean."""
    if isinstance(value, str) and (fraction := re.fullmatch(r"(\d{1,15}) */ *([1-9]\d{0,14})", value)):
        return int(fraction[1]) / int(fraction[2])
    return _refuse_bool(value)


def ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    """Validates that a pair of bounds is in order."""
    if bounds[0] > bounds[1]:
        raise ValueError("should give the lower bound first")
    return bounds


Number = Annotated[float, BeforeValidator(_read_number)]
Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Count = Annotated[Integer, Field(ge=1, le=2**30)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
PositiveFraction = Annotated[Positive, Field(le=1)]
Probability = Annotated[NonNegative, Field(le=1)]
