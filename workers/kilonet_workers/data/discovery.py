"""Opens a data set for each use, whatever its form, and refuses it where its labels, classes or splits are in doubt."""

import hashlib
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilonet.darknet.data_file import DataFile, is_data_file
from kilonet.errors import InputError
from kilonet.formats.imagenet import briefly
from kilonet.formats.snapshot import DataFingerprint
from kilonet_workers.data.copies import overlap
from kilonet_workers.data.doubts import Doubt, UnclearError, some
from kilonet_workers.data.forms.entries import is_clutter, on_disk
from kilonet_workers.data.forms.indexing import NoSuchSplitError
from kilonet_workers.data.forms.names import TRAIN, VALIDATION, Words, affixes_of, role_of
from kilonet_workers.data.holdout import Trained, held_out_by, hold_out
from kilonet_workers.data.source import DataSource
from kilonet_workers.data.split import Split
from kilonet_workers.data.survey import Survey

_HOLDOUT_ADVICE = "give holdout=0.1 to validate on a share of the training images"


class Splitting(NamedTuple):
    """Where a run's validation images come from."""

    val: Path | None = None
    holdout: float = 0.0
    is_holdout_inherited: bool = False  # then it holds only where there is no validation split
    earlier: Trained | None = None  # the run that this one resumes, or branches from
    is_same_run: bool = False


_AS_FOUND = Splitting()


@dataclass(frozen=True)
class DataSet:
    train: Split
    validation: Split
    class_names: tuple[str, ...]
    unused: Survey
    display_names: tuple[str, ...] = ()
    holdout: float = 0.0
    held_out: str = ""

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.train.warnings + self.validation.warnings))

    def fingerprint(self) -> DataFingerprint:
        train, validation = self.train, self.validation
        counts = tuple(np.bincount(train.labels, minlength=len(self.class_names)).tolist())
        digest = hashlib.sha256(validation.digests.encode()).hexdigest()[:16]
        return DataFingerprint(train.names_digest, train.content_digest, counts, digest, self.held_out)

    def account(self) -> Iterator[str]:
        """How it was read, for a run's first lines."""
        train, validation = self.train, self.validation
        counts = f"{len(train):,} images to train, {len(validation):,} to validate"
        yield f"data    {len(self.class_names)} classes, {counts}"
        yield f"classes {some(map(briefly, self.class_names), 5)}"
        yield f"train   {train.source}, as {train.form}"
        yield f"val     {validation.source}, as {validation.form}"
        yield f"labels  from {'; and from '.join(dict.fromkeys((train.reading.labels, validation.reading.labels)))}"
        yield f"unused  {self.unused}"

    def check_outside(self, out: Path) -> None:
        """A run among the class folders would become one of them."""
        for split in (self.train, self.validation):
            top, place = Path(split.reading.top).resolve(), out.resolve()
            if (
                split.reading.top
                and place.is_relative_to(top)
                and not any(map(is_clutter, place.relative_to(top).parts))
            ):
                beside = shlex.quote(str(top.parent / "runs" / place.name))
                raise InputError(f"{out}: lies inside {top}, where it would count as data; give --out {beside}")


def open_data_set(root: Path, splitting: Splitting = _AS_FOUND) -> DataSet:
    """The classes are the training split's."""
    source = DataSource(root, splitting.val)
    resumed = splitting.earlier if splitting.is_same_run else None
    with source.explaining():
        # The small split first, so that its faults show before the long scan.
        splits = _validation_unless_held_out(source, splitting)
        try:
            splits["train"] = source.open(TRAIN, may_be_the_split=bool(splitting.val) or not splits)
        except NoSuchSplitError as error:
            raise source.without_training(error) or error from None
        if not splitting.is_same_run:
            source.refuse_training(splits["train"])
        data = _data_set(source, splits, splitting)
    if is_data_file(root):
        data = replace(data, display_names=DataFile.read(root).display_names())
    is_validation_new = "val" in splits and (not resumed or _has_other_validation(resumed, data))
    if is_validation_new:
        source.refuse(data.validation.reading.doubts)
    if not splitting.is_same_run:
        source.refuse(data.unused.doubts)
    if is_validation_new and not splitting.val and (problem := overlap(data.train, data.validation)):
        named = shlex.quote(data.validation.source.replace(": ", "/"))
        raise InputError(f"{problem}. Remove the copies, give holdout=0.1, or if it is meant, give --val {named}")
    return data


def open_validation(
    root: Path,
    class_names: tuple[str, ...] = (),
    run: Trained | None = None,
    holdout: float | None = None,
    *,
    val: Path | None = None,
    is_order_known: bool = True,
) -> Split:
    """`root` is a data set's, or is the split itself. On the data of a `run` that held images out, it gives those.

    With `class_names`, the labels index them.
    """
    if val and holdout:
        raise _two_validations(holdout)
    source = DataSource(root, val)
    with source.explaining():
        whole, split = _to_score(source, run, holdout)
        split = split.labelled_as(class_names, is_order_known=is_order_known) if class_names else split
        source.refuse(split.reading.doubts)
        if not split.is_held_out:
            source.refuse(source.survey({"val": whole}, skips_training=True).doubts)
    return split


def open_splits(
    root: Path, val: Path | None = None, *, afresh: bool = False
) -> tuple[dict[str, Split], Survey, tuple[str, ...]]:
    """Those that are there, as "train" and "val", with one class list; what is unused; and why "val" is missing."""
    source, splits, missing = DataSource(root, val, afresh=afresh), {}, {}
    with source.explaining():
        words: Words
        for words in (VALIDATION, TRAIN):
            try:
                splits[words[0]] = source.open(words, may_be_the_split=bool(val))
            except NoSuchSplitError as error:
                missing[words] = error
        if not splits:
            words = _words_for_bare(root)
            with suppress(NoSuchSplitError):
                splits[words[0]] = source.open(words, may_be_the_split=True)
        unused = source.survey(splits)
        is_wanted = "train" not in splits and (not splits or "image" in unused.unused)
        if is_wanted and (refusal := source.without_training(missing[TRAIN], is_needed=not splits)):
            raise refusal
        if train := splits.get("train"):
            source.refuse_training(train)
            class_names = _class_names(train)
            if "val" in splits:
                splits = {"train": train, "val": replace(splits["val"].labelled_as(class_names), classes=train.classes)}
        source.refuse([*_doubts_of(splits), *unused.doubts])
    if "val" in splits:
        return splits, unused, ()
    advice = source.without_validation(InputError("There is no validation split"), _HOLDOUT_ADVICE)
    return splits, unused, advice.lines


def open_images(root: Path) -> Split:
    """The training split, or failing that any images, with labels or without."""
    source = DataSource(root)
    with source.explaining():
        for words in (TRAIN, VALIDATION):
            with suppress(NoSuchSplitError):
                return source.open(words, needs_labels=False)
        return source.open(_words_for_bare(root), may_be_the_split=True, needs_labels=False)


def _data_set(source: DataSource, splits: Mapping[str, Split], splitting: Splitting) -> DataSet:
    class_names, unused = _class_names(splits["train"]), source.survey(splits)
    if "val" in splits:
        return DataSet(splits["train"], splits["val"].labelled_as(class_names), class_names, unused)
    earlier, is_same_run = splitting.earlier, splitting.is_same_run
    share = _share_after(earlier, splitting) if earlier and not is_same_run else splitting.holdout
    train, held, record = hold_out(splits["train"], share, earlier, is_same_run=is_same_run)
    return DataSet(train, held.labelled_as(class_names), class_names, unused, holdout=share, held_out=record)


def _has_other_validation(run: Trained, data: DataSet) -> bool:
    """A run goes on with the data that it had. If its training images have changed too, it is refused for that."""
    then, now = run.data, data.fingerprint()
    return then.names_digest == now.names_digest and then.validation_digest not in ("", now.validation_digest)


def _validation_unless_held_out(source: DataSource, splitting: Splitting) -> dict[str, Split]:
    if splitting.holdout and not splitting.is_holdout_inherited:
        if splitting.val:
            raise _two_validations(splitting.holdout)
        return {}
    try:
        return {"val": source.open(VALIDATION)}
    except NoSuchSplitError as error:
        if splitting.holdout:
            return {}
        try:
            source.refuse_training(source.open(TRAIN))  # or one refusal would only lead to the next
        except NoSuchSplitError as other:
            raise source.without_training(other) or other from None
        raise source.without_validation(error, _HOLDOUT_ADVICE) from None


def _two_validations(holdout: float) -> InputError:
    return InputError(f"--val and holdout={holdout:g} both say what to validate on; give one")


def _share_after(earlier: Trained, splitting: Splitting) -> float:
    """Any image that the earlier run did not hold out, it trained on."""
    if earlier.holdout and (splitting.is_holdout_inherited or splitting.holdout <= earlier.holdout):
        return min(splitting.holdout, earlier.holdout)
    held, fewer = (
        (f"{100 * earlier.holdout:g}%", f"holdout={earlier.holdout:g}, or ") if earlier.holdout else ("nothing", "")
    )
    raise InputError(
        f"holdout: the run that these weights come from held out {held}, so {100 * splitting.holdout:g}% would take "
        f"images that it trained on. Give {fewer}a validation split"
    )


def _to_score(source: DataSource, run: Trained | None, holdout: float | None) -> tuple[Split, Split]:
    """A split, and the part of it that counts."""
    if holdout:
        whole = source.open(TRAIN, may_be_the_split=True)
        share = _share_after(run, Splitting(holdout=holdout)) if run else holdout
        return whole, hold_out(
            whole, share, run, is_same_run=bool(run and run.holdout == share and held_out_by(whole, run))
        ).held
    with suppress(NoSuchSplitError):
        return (whole := source.open(VALIDATION)), whole
    if run and run.holdout and holdout is None:
        with suppress(InputError):  # a test set need not be fit for training
            if held := held_out_by(whole := source.open(TRAIN, may_be_the_split=True), run):
                return whole, held
    try:
        return (whole := source.open(VALIDATION, may_be_the_split=True)), whole
    except NoSuchSplitError as error:
        if holdout == 0:
            return (whole := source.open(TRAIN, may_be_the_split=True)), whole
        raise source.without_validation(error, "give holdout=0 to score the training images") from None


def _class_names(train: Split) -> tuple[str, ...]:
    if len(class_names := train.own_class_names()) < 2:
        problem = f"{train.source}: has one class, '{class_names[0]}', and a classifier needs two or more"
        raise UnclearError(problem, is_of_layout=True)
    return class_names


def _doubts_of(splits: Mapping[str, Split]) -> list[Doubt]:
    return [doubt for split in splits.values() for doubt in split.reading.doubts]


def _words_for_bare(root: Path) -> Words:
    """Class folders alone count as training's, unless their folder is named otherwise."""
    entry = on_disk(root.absolute())
    is_test_split = role_of(entry.stem) == "test" and len(affixes_of(entry.stem)) < 2
    return VALIDATION if entry.split_word in VALIDATION or is_test_split else TRAIN
