"""Signs that a data set's labels, classes or splits may have been misread, each with the keys that resolve it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kilonet.errors import InputError

YamlKeys = dict[str, Any]  # some of the keys of a dataset.yaml, with their values


class Ambiguity(NamedTuple):
    """A reason to suspect that the data was misread. A reader records it and carries on.

    It makes a new run, an evaluation or a pack fail. A run that has already trained on this interpretation of the
    data may resume. The cache stores the fields in this order.
    """

    problem: str
    fix: YamlKeys | None = None  # the dataset.yaml keys that resolve it
    about_layout: bool = False  # if so, a guess at the whole layout is better advice than `fix`, where there is one
    about_classes: bool = False  # if so, it is dropped when every class matches one of a model's by name
    fix_intro: str = ""  # words that introduce `fix`, such as "If they are classes", unless `problem` ends with them

    def as_error(self) -> "AmbiguousDataError":
        return AmbiguousDataError(*self)


class AmbiguousDataError(InputError):
    """An ambiguity that stops the reading at once. It takes the arguments of `Ambiguity`."""

    def __init__(self, *fields: Any, **named: Any) -> None:
        self.ambiguity = Ambiguity(*fields, **named)
        super().__init__(self.ambiguity.problem)


def first_few(names: Iterable[object], limit: int = 3) -> str:
    """Lists the first few names for a message: "a, b, c and 7 more"."""
    listed = list(map(str, names))
    shown = ", ".join(listed[:limit])
    return f"{shown} and {len(listed) - limit:,} more" if len(listed) > limit else shown
