"""Checks of the modules' arguments and inputs."""

from collections.abc import Sequence
from numbers import Integral

from kilonet.errors import InputError
from kilonet.nn.value import Traced, Value, value_of

Size = int | Sequence[int]


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} should be a whole number of at least {least}, not {value!r}")
    return int(value)


def pair(name: str, value: Size, least: int = 1) -> tuple[int, int]:
    """A size for the rows and the columns, from one number or two."""
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise InputError(f"{name} should be one number or two, not {value!r}")
    return whole(name, both[0], least), whole(name, both[1], least)


def only(name: str, value: object, supported: object, reason: str = "") -> None:
    """Refuses any value of one of PyTorch's arguments but the one that kilonet has."""
    if value != supported:
        raise InputError(f"{name}={value!r} is not supported, only {supported!r}{reason}")


def with_channels(x: Traced, channels: int, hint: str = "") -> Value:
    """x as a value, which must have that many channels."""
    value = value_of(x)
    if value.tensor.channels != channels:
        found = f"{value.tensor.describe()}, which has {value.tensor.channels}"
        raise InputError(f"takes {channels} channels, but gets {found}{hint}")
    return value
