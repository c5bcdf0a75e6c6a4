"""The base of everything that users write in YAML: frozen, typed, and closed to unknown keys."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from kilonet.errors import suggestion


class Inactive(NamedTuple):
    """A key that has no effect, given the values of the keys that are its `causes`."""

    key: str
    causes: tuple[str, ...]
    remedy: str  # what would make it act
    harmless: tuple[object, ...] = ()  # values that ask for what happens anyway


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True, defer_build=True)
    # Keys that change nothing at 1. With that value they are accepted even where another `name` is selected.
    multiplier_keys: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in known and key not in cls.model_fields:
                    context = {"key": str(key), "hint": suggestion(str(key), known)}
                    raise PydanticCustomError("unknown_key", "unknown key; {hint}", context)
            # None also switches off a key that 0 or false does.
            off = {name for name, field in cls.model_fields.items() if field.default in (0, (), (0, 0, 0, 0))}
            return {key: value for key, value in given.items() if value is not None or key not in off}
        return given

    def inactive_keys(self) -> Iterator[Inactive]:
        yield from ()


def _refuse_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _read_number(value: Any) -> Any:
    if isinstance(value, str) and (fraction := re.fullmatch(r"(\d{1,15}) */ *([1-9]\d{0,14})", value)):
        return int(fraction[1]) / int(fraction[2])
    return _refuse_flag(value)


def ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("should give the lower bound first")
    return bounds


Number = Annotated[float, BeforeValidator(_read_number)]
Whole = Annotated[int, BeforeValidator(_refuse_flag)]
Count = Annotated[Whole, Field(ge=1, le=2**30)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
UpToOne = Annotated[Positive, Field(le=1)]
Chance = Annotated[NonNegative, Field(le=1)]
