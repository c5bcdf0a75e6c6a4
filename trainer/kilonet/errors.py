"""The error for bad input, the problems that a recipe can have, and spelling suggestions for messages."""

import difflib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

# Other libraries' names, for which the closest spelling here would mislead. None marks a feature that kilonet lacks.
_OTHER_NAMES = {
    "silu": "swish",
    "sigmoid": "logistic",
    "hardtanh": "hardtan",
    "act_layer": "activation",
    "drop_rate": "dropout",
    **dict.fromkeys(("leaky_relu", "leakyrelu"), "leaky"),
    **dict.fromkeys(("none", "identity"), "linear"),
    **dict.fromkeys(("linear", "dense"), "connected"),
    **dict.fromkeys(("gelu", "celu", "prelu", "rrelu", "hardswish", "hard_swish", "hard_mish", "nadam", "radam")),
}


class InputError(ValueError):
    """Bad input, which the user can correct. The message names the file, key or line at fault.

    Commands print it without a traceback and exit with status 2. Its notes (`add_note`), if it has any, are the lines
    of a file that would fix the problem.
    """

    @property
    def lines(self) -> tuple[str, ...]:
        """The message, followed by the notes."""
        return str(self), *getattr(self, "__notes__", ())


class RecipeUse(IntEnum):
    """What a recipe is used for. Each use depends on more of its keys than the one before."""

    PREDICT = 0
    STEP = 1  # training steps on the caller's own arrays, or planning such steps
    RUN = 2  # a whole training run on a data set


class RecipeProblem(NamedTuple):
    """A problem in a recipe that rules out one use and every later one.

    Problems are collected instead of raised at once, so that a model that cannot be trained can still predict.
    """

    message: str
    use: RecipeUse = RecipeUse.STEP


def raise_problems(problems: Iterable[RecipeProblem], use: RecipeUse) -> None:
    """Raises InputError for the most basic of the problems that rule out `use`, if there is any."""
    if found := [problem for problem in problems if problem.use <= use]:
        raise InputError(min(found, key=lambda problem: problem.use).message)


def suggestion(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A hint to end a message about an unknown word: the closest known word, or else `otherwise` or them all."""
    choices, word = sorted(known), word.lower()
    if (ours := _OTHER_NAMES.get(word)) in choices:
        return f"write {ours}"
    spellings = {choice.lower(): choice for choice in choices}
    completions = [spelling for spelling in spellings if spelling.startswith(word)]
    nearest = completions if len(completions) == 1 else difflib.get_close_matches(word, spellings, n=1)
    if nearest and word not in _OTHER_NAMES:
        return f"did you mean '{spellings[nearest[0]]}'?"
    return otherwise or f"choose from {', '.join(choices)}"
