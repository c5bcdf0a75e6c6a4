"""The error that a user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the file, key or line; commands print it alone and exit with status 2."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    choices = sorted(known)
    completions = [choice for choice in choices if choice.startswith(word.lower())]
    nearest = completions if len(completions) == 1 else difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"
