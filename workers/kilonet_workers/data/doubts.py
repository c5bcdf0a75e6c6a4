"""Signs that a data set's labels, classes or splits may have been misread, each with the keys that resolve it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kilonet.errors import InputError

Keys = dict[str, Any]  # some of the keys of a dataset.yaml, with their values


class Doubt(NamedTuple):
    """A reason to suspect that the data was misread. A reader records it and carries on.

    It makes a new run, an evaluation or a pack fail. A run that has already trained on this interpretation of the
    data may resume. The cache stores the fields in this order.
    """

    problem: str
    fix: Keys | None = None  # the dataset.yaml keys that resolve it
    is_of_layout: bool = False  # if so, a guess at the whole layout is better advice than `fix`, where there is one
    is_of_classes: bool = False  # if so, it is dropped when every class matches one of a model's by name
    choice: str = ""  # words that introduce `fix`, such as "If they are classes", unless `problem` ends with them

    def as_error(self) -> "UnclearError":
        return UnclearError(*self)


class UnclearError(InputError):
    """An ambiguity that stops the reading at once. It takes the arguments of `Ambiguity`."""

    def __init__(self, *fields: Any, **named: Any) -> None:
        self.doubt = Doubt(*fields, **named)
        super().__init__(self.doubt.problem)


def some(names: Iterable[object], limit: int = 3) -> str:
    """Lists the first few names for a message: "a, b, c and 7 more"."""
    listed = list(map(str, names))
    shown = ", ".join(listed[:limit])
    return f"{shown} and {len(listed) - limit:,} more" if len(listed) > limit else shown
