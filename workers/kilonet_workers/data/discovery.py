"""The entry points that open a data set, in any layout, for training, evaluation, checking or packing.

They raise InputError if its labels, classes or splits are ambiguous.
"""

import hashlib
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kilonet.darknet.files.data_file import DataFile, is_data_file
from kilonet.errors import InputError
from kilonet.formats.imagenet import short_name
from kilonet.formats.snapshot import DataFingerprint
from kilonet_workers.data.ambiguity import Ambiguity, AmbiguousDataError, first_few
from kilonet_workers.data.duplicates import describe_leak
from kilonet_workers.data.forms.entries import is_clutter, on_disk
from kilonet_workers.data.forms.indexing import NoSuchSplitError
from kilonet_workers.data.forms.names import TRAIN, VALIDATION, SplitAliases, affixes_of, split_role
from kilonet_workers.data.holdout import PriorRun, held_out_by, hold_out
from kilonet_workers.data.label_sets import describe_label_counts, label_counts
from kilonet_workers.data.source import DataSource
from kilonet_workers.data.split import Split
from kilonet_workers.data.unused_files import UnusedFiles

_HOLDOUT_ADVICE = "give holdout=0.1 to validate on a share of the training images"


class ValidationOptions(NamedTuple):
    """How a run gets its validation split. By default it is the one that is found in the data set."""

    val: Path | None = None  # --val
    holdout: float = 0.0  # the share of the training images to hold out
    is_holdout_inherited: bool = False  # the user did not ask for it, so it applies only without a validation split
    earlier: PriorRun | None = None  # the run that this one resumes, or branches from
    is_same_run: bool = False  # whether it resumes `earlier`


_DEFAULT_OPTIONS = ValidationOptions()


@dataclass(frozen=True)
class DataSet:
    """A training split and a validation split, whose labels both index `class_names`."""

    train: Split
    validation: Split
    class_names: tuple[str, ...]
    unused: UnusedFiles
    display_names: tuple[str, ...] = ()
    holdout: float = 0.0  # the share that was held out for validation, if any
    held_out: str = ""  # which images those are, as checkpoints store it

    @property
    def is_multi_label(self) -> bool:
        """Whether an image has any number of labels. If so, both splits are multi-label."""
        return self.train.is_multi_label

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.train.warnings + self.validation.warnings))

    def fingerprint(self) -> DataFingerprint:
        """What a checkpoint stores to recognise this data, wherever it has been moved."""
        train, validation = self.train, self.validation
        counts = tuple(train.class_counts(len(self.class_names)).tolist())
        digest = hashlib.sha256(validation.digests.encode()).hexdigest()[:16]
        return DataFingerprint(train.names_digest, train.content_digest, counts, digest, self.held_out, len(train))

    def summary_lines(self) -> Iterator[str]:
        """The lines at the start of a run's log that say how the data was read."""
        train, validation = self.train, self.validation
        counts = f"{len(train):,} images to train, {len(validation):,} to validate"
        yield f"data    {len(self.class_names)} classes, {counts}"
        yield f"classes {first_few(map(short_name, self.class_names), 5)}"
        yield f"train   {train.source}, as {train.form}"
        yield f"val     {validation.source}, as {validation.form}"
        origins = dict.fromkeys((train.provenance.labels, validation.provenance.labels))
        yield f"labels  from {'; and from '.join(origins)}"
        if self.is_multi_label:
            yield f"        {describe_label_counts(label_counts(train.labels))}"
        yield f"unused  {self.unused}"

    def check_outside(self, out: Path) -> None:
        """Refuses a run directory inside a split's folder, where it would become a class."""
        run = out.resolve()
        for split in (self.train, self.validation):
            if not split.provenance.top:
                continue
            top = Path(split.provenance.top).resolve()
            if run.is_relative_to(top) and not any(map(is_clutter, run.relative_to(top).parts)):
                beside = shlex.quote(str(top.parent / "runs" / run.name))
                raise InputError(f"{out}: lies inside {top}, where it would count as data; give --out {beside}")


def open_data_set(root: Path, options: ValidationOptions = _DEFAULT_OPTIONS) -> DataSet:
    """Opens a data set for training. The training split defines the classes.

    A resumed run is not refused for ambiguities in the data that it has already used.
    """
    source = DataSource(root, options.val)
    resumed = options.earlier if options.is_same_run else None
    with source.adding_advice():
        # The small split first, so that its faults show before the long scan.
        splits = _validation_unless_held_out(source, options)
        try:
            splits["train"] = source.open(TRAIN, root_may_be_split=bool(options.val) or not splits)
        except NoSuchSplitError as error:
            raise source.without_training(error) or error from None
        if not options.is_same_run:
            source.refuse_training(splits["train"])
        data = _data_set(source, splits, options)
    if is_data_file(root):
        data = replace(data, display_names=DataFile.read(root).display_names())
    is_validation_new = "val" in splits and (not resumed or _has_other_validation(resumed, data))
    if is_validation_new:
        source.refuse(data.validation.provenance.ambiguities)
    if not options.is_same_run:
        source.refuse(data.unused.ambiguities)
    if is_validation_new and not options.val and (problem := describe_leak(data.train, data.validation)):
        named = shlex.quote(data.validation.source.replace(": ", "/"))
        raise InputError(f"{problem}. Remove the copies, give holdout=0.1, or if this is intended, give --val {named}")
    return data


def open_validation(
    root: Path,
    class_names: tuple[str, ...] = (),
    run: PriorRun | None = None,
    holdout: float | None = None,
    *,
    val: Path | None = None,
    is_order_known: bool = True,
) -> Split:
    """Opens the images to evaluate on. `root` is a data set, or the validation split itself.

    On the data of a `run` that held images out, this returns those images. If `class_names` is given, the labels are
    mapped to indices into it.
    """
    if val and holdout:
        raise _val_and_holdout_error(holdout)
    source = DataSource(root, val)
    with source.adding_advice():
        whole, split = _open_for_evaluation(source, run, holdout)
        split = split.labelled_as(class_names, is_order_known=is_order_known) if class_names else split
        source.refuse(split.provenance.ambiguities)
        if not split.is_held_out:
            source.refuse(source.find_unused_files({"val": whole}, skips_training=True).ambiguities)
    return split


def open_splits(
    root: Path, val: Path | None = None, *, rebuild: bool = False
) -> tuple[dict[str, Split], UnusedFiles, tuple[str, ...]]:
    """Opens whichever splits exist, for `data check` and `data pack`.

    Returns the splits under "train" and "val", with one list of classes; the unused files; and the lines of advice to
    print if there is no validation split.
    """
    source = DataSource(root, val, rebuild=rebuild)
    splits, missing = {}, {}
    with source.adding_advice():
        aliases: SplitAliases
        for aliases in (VALIDATION, TRAIN):
            try:
                splits[aliases[0]] = source.open(aliases, root_may_be_split=bool(val))
            except NoSuchSplitError as error:
                missing[aliases] = error
        if not splits:
            aliases = _split_of_bare_root(root)
            with suppress(NoSuchSplitError):
                splits[aliases[0]] = source.open(aliases, root_may_be_split=True)
        unused = source.find_unused_files(splits)
        expects_training = "train" not in splits and (not splits or "image" in unused.counts)
        if expects_training and (refusal := source.without_training(missing[TRAIN], is_needed=not splits)):
            raise refusal
        if train := splits.get("train"):
            source.refuse_training(train)
            class_names = _class_names(train)
            if "val" in splits:
                validation = _labelled_like(train, splits["val"], class_names)
                splits = {"train": train, "val": replace(validation, classes=train.classes)}
        source.refuse([*_ambiguities_of(splits), *unused.ambiguities])
    if "val" in splits:
        return splits, unused, ()
    advice = source.without_validation(InputError("There is no validation split"), _HOLDOUT_ADVICE)
    return splits, unused, advice.lines


def open_images(root: Path) -> Split:
    """Opens the training split, or failing that any images, with or without labels."""
    source = DataSource(root)
    with source.adding_advice():
        for aliases in (TRAIN, VALIDATION):
            with suppress(NoSuchSplitError):
                return source.open(aliases, needs_labels=False)
        return source.open(_split_of_bare_root(root), root_may_be_split=True, needs_labels=False)


def _data_set(source: DataSource, splits: Mapping[str, Split], options: ValidationOptions) -> DataSet:
    """Builds the data set from the opened splits, holding images out if there is no validation split."""
    class_names, unused = _class_names(splits["train"]), source.find_unused_files(splits)
    if "val" in splits:
        return DataSet(
            splits["train"], _labelled_like(splits["train"], splits["val"], class_names), class_names, unused
        )
    earlier, is_same_run = options.earlier, options.is_same_run
    share = _allowed_holdout(earlier, options) if earlier and not is_same_run else options.holdout
    train, held, record = hold_out(splits["train"], share, earlier, is_same_run=is_same_run)
    return DataSet(train, held.labelled_as(class_names), class_names, unused, holdout=share, held_out=record)


def _labelled_like(train: Split, validation: Split, class_names: tuple[str, ...]) -> Split:
    """The validation split with the training split's classes, and multi-label if that is."""
    if validation.is_multi_label and not train.is_multi_label:
        raise AmbiguousDataError(
            f"{validation.source}: gives an image any number of labels, but {train.source} gives it one. To train for "
            "any number",
            {"multi_label": True},
        )
    validation = validation.labelled_as(class_names)
    return validation.as_multi_label() if train.is_multi_label else validation


def _has_other_validation(run: PriorRun, data: DataSet) -> bool:
    """Whether a resumed run has its old training images but a new validation split, which must be checked.

    If its training images have changed too, it is refused for that elsewhere.
    """
    then, now = run.data, data.fingerprint()
    return then.names_digest == now.names_digest and then.validation_digest not in ("", now.validation_digest)


def _validation_unless_held_out(source: DataSource, options: ValidationOptions) -> dict[str, Split]:
    """{"val": the validation split}, or an empty dict if a holdout takes its place."""
    if options.holdout and not options.is_holdout_inherited:
        if options.val:
            raise _val_and_holdout_error(options.holdout)
        return {}
    try:
        return {"val": source.open(VALIDATION)}
    except NoSuchSplitError as error:
        if options.holdout:
            return {}
        try:
            source.refuse_training(source.open(TRAIN))  # first, or the user would fix one error and meet this one
        except NoSuchSplitError as other:
            raise source.without_training(other) or other from None
        raise source.without_validation(error, _HOLDOUT_ADVICE) from None


def _val_and_holdout_error(holdout: float) -> InputError:
    return InputError(f"--val and holdout={holdout:g} both say what to validate on; give one")


def _allowed_holdout(earlier: PriorRun, options: ValidationOptions) -> float:
    """The share to hold out after an earlier run, which trained on every image that it did not hold out itself."""
    if earlier.holdout and (options.is_holdout_inherited or options.holdout <= earlier.holdout):
        return min(options.holdout, earlier.holdout)
    held = f"{100 * earlier.holdout:g}%" if earlier.holdout else "nothing"
    remedy = f"holdout={earlier.holdout:g}, or a validation split" if earlier.holdout else "a validation split"
    raise InputError(
        f"holdout: the run that these weights come from held out {held}, so {100 * options.holdout:g}% would take "
        f"images that it trained on. Give {remedy}"
    )


def _open_for_evaluation(source: DataSource, run: PriorRun | None, holdout: float | None) -> tuple[Split, Split]:
    """Returns a whole split and the part of it to evaluate on, which differ only for a holdout."""
    if holdout:
        whole = source.open(TRAIN, root_may_be_split=True)
        share = _allowed_holdout(run, ValidationOptions(holdout=holdout)) if run else holdout
        is_same_run = bool(run and run.holdout == share and held_out_by(whole, run))
        return whole, hold_out(whole, share, run, is_same_run=is_same_run).held
    with suppress(NoSuchSplitError):
        whole = source.open(VALIDATION)
        return whole, whole
    if run and run.holdout and holdout is None:
        with suppress(InputError):  # a test set need not be fit for training
            if held := held_out_by(whole := source.open(TRAIN, root_may_be_split=True), run):
                return whole, held
    try:
        whole = source.open(VALIDATION, root_may_be_split=True)
    except NoSuchSplitError as error:
        if holdout != 0:
            raise source.without_validation(error, "give holdout=0 to score the training images") from None
        whole = source.open(TRAIN, root_may_be_split=True)
    return whole, whole


def _class_names(train: Split) -> tuple[str, ...]:
    if len(class_names := train.class_names()) < 2:
        problem = f"{train.source}: has one class, '{class_names[0]}', and a classifier needs two or more"
        raise AmbiguousDataError(problem, about_layout=True)
    return class_names


def _ambiguities_of(splits: Mapping[str, Split]) -> list[Ambiguity]:
    return [ambiguity for split in splits.values() for ambiguity in split.provenance.ambiguities]


def _split_of_bare_root(root: Path) -> SplitAliases:
    """Which split a root without splits counts as: training, unless it is named as a validation or test split."""
    entry = on_disk(root.absolute())
    is_test_split = split_role(entry.stem) == "test" and len(affixes_of(entry.stem)) < 2
    return VALIDATION if entry.split_alias in VALIDATION or is_test_split else TRAIN
