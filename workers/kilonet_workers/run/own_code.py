"""Chooses the version of the user's files that a job runs, and keeps a copy of them in the run directory."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from kilonet.config.recipe import Recipe
from kilonet.config.sources import Author
from kilonet.errors import InputError
from kilonet.formats.snapshot import Snapshot
from kilonet.models.blueprint import Blueprint
from kilonet.user_code import UserFunction, capture
from kilonet_workers.run.claim import ClaimedRun

_MODEL = "model"


@dataclass(frozen=True)
class OwnCode:
    """A key that the command sets reads its file as it is now. A key that comes from a run uses that run's copy."""

    blueprint: Blueprint
    handed: Mapping[str, UserFunction]  # to `kilonet.train`, by label
    earlier: Snapshot | None = None  # the run whose recipe the blueprint continues

    def functions(self) -> dict[str, UserFunction]:
        """By reference. Nothing is run."""
        found = {}
        for key, reference in _references(self.blueprint.recipe):
            if self.earlier and self.is_inherited(key) and reference not in self.handed:
                if reference in self.earlier.code:
                    found[reference] = self.earlier.code[reference]
            elif key == _MODEL:
                with suppress(InputError):  # the run has its graph, so the copy is only a record
                    found[reference] = capture(reference)
            else:
                found[reference] = self.handed.get(reference) or capture(reference)
        return found

    def is_inherited(self, key: str) -> bool:
        setting = self.blueprint.resolution.settings.get(key)
        return bool(self.earlier and setting and setting.source.author is Author.RUN)

    def warnings(self, functions: Mapping[str, UserFunction]) -> Iterator[str]:
        """One for each key whose file is no longer what the run's copy is."""
        for key, reference in _references(self.blueprint.recipe):
            function = functions.get(reference)
            if function and function.path and self.is_inherited(key) and _has_changed(function):
                value = function.path if key == _MODEL else reference
                remedy = f"{'resume' if key == 'callbacks' else 'branch'} with {key}={value}"
                yield f"{function.path} has changed, and the run keeps its own copy; for the new one, {remedy}"


def write_copies(run: ClaimedRun, snapshot: Snapshot) -> None:
    """Writes code/KEY/ for people to read. A job runs the copy in the checkpoint, which has a checksum."""
    folders = set[str]()
    for key, reference in _references(snapshot.recipe):
        if (function := snapshot.code.get(reference)) is None:
            continue
        folders.add(name := f"{key}-{len(folders) + 1}" if key in folders else key)
        for file, text in function.sources.items():
            path = run.code_folder / name / (file if function.path else f"{reference.strip('<>')}.py")
            if ".." not in path.parts and path.is_relative_to(run.code_folder):  # a checkpoint is anyone's file
                with run.writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                run.publish(path, text.encode(errors="replace"))


def _references(recipe: Recipe) -> Iterator[tuple[str, str]]:
    if isinstance(recipe.model, str) and recipe.model.lower().endswith(".py"):
        yield _MODEL, f"{recipe.model}:{_MODEL}"
    for key, references in recipe.own_code.items():
        yield from ((key, reference) for reference in references)


def _has_changed(function: UserFunction) -> bool:
    try:
        return capture(function.reference).digest != function.digest
    except InputError:
        return bool(function.path and function.path.exists())  # one that is gone cannot have been meant
