"""A data set as its user names it: by --data, any dataset.yaml, and --val. It opens splits, and words refusals."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from kilonet.errors import InputError
from kilonet.host.progress import progress
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import Watch, cached_index
from kilonet_workers.data.description import FILE_NAME, as_lines, read_description
from kilonet_workers.data.doubts import Doubt, Keys, UnclearError
from kilonet_workers.data.forms.entries import Entry, on_disk
from kilonet_workers.data.forms.indexing import NoSuchSplitError, index_source
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    PARQUET_SUFFIX,
    READ_SUFFIXES,
    TRAIN,
    VALIDATION,
    Words,
    role_of,
)
from kilonet_workers.data.forms.packed import open_packed
from kilonet_workers.data.forms.patterns import pattern_of
from kilonet_workers.data.forms.recognition import Source, find_home, find_source, named_source
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tree import Tree, absolute
from kilonet_workers.data.proposal import propose
from kilonet_workers.data.split import Split
from kilonet_workers.data.survey import Survey, survey


class DataSource:
    def __init__(self, data: Path, val: Path | None = None, *, afresh: bool = False) -> None:
        root, self._description, self._document = read_description(data)
        self._data, self._val, self._afresh = data, val and absolute(val), afresh
        self.tree = Tree(absolute(root), self._description.ignore or ())

    def open(self, words: Words, *, may_be_the_split: bool = False, needs_labels: bool = True) -> Split:
        tree, source = self._source(words, may_be_the_split)
        if source is None:
            raise NoSuchSplitError(on_disk(self.tree.root), words)
        own = {} if self._val and words is VALIDATION else self._description.own_keys(words[0])
        own.pop("path", None)
        split = open_packed(source.entries, source.nearby) or self._indexed(
            tree, source, words, self._description.shared_keys | own, may_be_the_split, needs_labels
        )
        if needs_labels:
            self._refuse_idle_keys((words[0],), own, [split])
        return split

    def survey(self, splits: Mapping[str, Split], *, skips_training: bool = False) -> Survey:
        if "train" in splits:
            self._refuse_idle_keys((), self._description.shared_keys, splits.values())
        return survey(self.tree, splits, self._description.ignore, afresh=self._afresh, skips_training=skips_training)

    def refuse(self, doubts: Iterable[Doubt]) -> None:
        for doubt in doubts:
            raise self._refusal(doubt)

    def refuse_training(self, train: Split) -> None:
        """Where folders may not be the classes, a table that labels all their images is the better answer."""
        if any(doubt.is_of_classes and doubt.is_of_layout for doubt in train.reading.doubts[:1]):
            found = survey(self.tree, {"train": train}, self._description.ignore, afresh=self._afresh)
            self.refuse(doubt for doubt in found.doubts if doubt.keys and "train" in doubt.keys)
        self.refuse(train.reading.doubts)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds to an error in the block the dataset.yaml that settles it."""
        try:
            yield
        except UnclearError as error:
            raise self._refusal(error.doubt) from None

    def without_validation(self, error: InputError, otherwise: str) -> InputError:
        """The error, with how to take a test split in its place if there is one with labels."""
        for path in self._test_splits():
            with suppress(InputError):
                split = DataSource(self._data, path).open(VALIDATION)
                if len(set(split.labels.tolist())) > 1:
                    advice = f"To validate on its test split, give --val {shlex.quote(str(path))}"
                    return InputError(f"{error}. {advice}; or {otherwise}")
        if "val" in (drafted := self._drafted or {}):
            return self._with_file(f"{error}. Either {otherwise}; or to validate on its test split", drafted)
        return InputError(f"{error}. Name one with --val, or {otherwise}")

    def without_training(self, error: NoSuchSplitError, is_needed: bool = True) -> InputError | None:
        """None if it is not needed, and nothing looks like one."""
        root = on_disk(self.tree.root)
        if is_needed and (not root.is_folder or self.tree.listing(root)):
            with suppress(NoSuchSplitError):
                split = self.open(TRAIN, may_be_the_split=True)
                self.refuse_training(split)
                self.refuse(self.survey({"train": split}).doubts)
                advice = "give holdout=0.1, which sets a share aside for validation, or --val PATH"
                return InputError(
                    f"{self._data}: has no splits, but can be read as {split.form}. To train on it, {advice}"
                )
        if drafted := self._drafted:
            return self._with_file(f"{error}. If this is the layout", drafted)
        return InputError(str(error)) if is_needed else None

    def _named(self, words: Words) -> Path | None:
        path = self._description.own_keys(words[0]).get("path")
        return self._val if self._val and words is VALIDATION else path and self.tree.place(path)

    def _source(self, words: Words, may_be_the_split: bool) -> tuple[Tree, Source | None]:
        if path := self._named(words):
            return self.tree, named_source(self.tree, path, words)
        # What is named as one split holds no other, whatever its classes are called.
        other = self._description.own_keys("val" if words is TRAIN else "train").get("path")
        tree = self.tree.without(self.tree.place(other)) if other else self.tree
        return tree, find_source(tree, words, may_be_the_split=may_be_the_split and not (other and words is VALIDATION))

    def _indexed(
        self, tree: Tree, source: Source, words: Words, keys: Keys, may_be_the_split: bool, needs_labels: bool
    ) -> Split:
        def build(watch: Watch) -> Split:
            with progress(f"indexing the {words[0]} split of {self._data}", None) as advance:
                scan = Scan(tree, watch, SplitBuilder(advance), words[0], keys, needs_labels)
                try:
                    return index_source(scan, source, words, may_be_the_split).read_as(scan.reading)
                except NoSuchSplitError:
                    raise
                except InputError:
                    # Reading went on past a doubt, which is likely to be the cause.
                    if needs_labels and (doubts := scan.reading.doubts):
                        raise UnclearError(*doubts[0]) from None
                    raise

        places = [
            [own.path for own in entries]
            for entries in (source.entries, source.nearby, source.homes, source.list_bases)
        ]
        kind = (
            source.is_whole_set,
            source.is_whole_set and may_be_the_split,
            source.is_chosen,
            source.within,
            source.doubts,
        )
        key = places, kind, words, needs_labels, keys, tree.identity, READ_SUFFIXES
        return cached_index(key, build, afresh=self._afresh)

    def _refuse_idle_keys(self, place: tuple[str, ...], keys: Keys, splits: Iterable[Split]) -> None:
        splits = list(splits)
        for key in keys:
            if self._document and not any(key in split.reading.keys for split in splits):
                forms = " and ".join(dict.fromkeys(split.form for split in splits))
                raise self._document.error((*place, key), f"has no effect on {forms}; leave it out")

    def _test_splits(self) -> list[Path]:
        with suppress(InputError):
            home = find_home(self.tree, self.tree.top(), [], [])
            marked = [entry for entry in (home.contents if home else ()) if role_of(entry.stem) == "test"]
            return [Path(path) for path in _as_splits(marked)]
        return []

    @cached_property
    def _drafted(self) -> Keys | None:
        """None once the user has said where the splits are."""
        root = on_disk(self.tree.root)
        is_open = (root.is_folder or root.has_suffix(ARCHIVE_SUFFIXES)) and not self._description.names_splits
        return propose(self.tree) if is_open else None

    def _refusal(self, doubt: Doubt) -> InputError:
        if doubt.is_of_layout and (drafted := self._drafted) and _says_more(drafted, doubt.keys):
            return self._with_file(f"{doubt.problem}. If this is the layout", drafted)
        problem = f"{doubt.problem}. {doubt.choice}" if doubt.choice else doubt.problem
        return self._with_file(problem, doubt.keys) if doubt.keys else InputError(problem)

    def _with_file(self, problem: str, keys: Keys) -> InputError:
        merged: Keys = self._description.model_dump(exclude_none=True) | {"root": str(self.tree.root)}
        for key, value in keys.items():
            if key in ("train", "val"):
                value = merged.get(key, {}) | ({"path": value} if isinstance(value, str) else value)
            merged[key] = [*merged.get(key, ()), *value] if key == "ignore" else value
        error = InputError(f"{problem}, save these lines as {FILE_NAME} and give that as --data:")
        for line in as_lines(merged):
            error.add_note(line)
        if "train" in keys and "val" not in merged and not self._val:
            error.add_note("# Without a validation split, train with holdout=0.1.")
        return error


def _says_more(drafted: Keys, own: Keys | None) -> bool:
    """Than a doubt's own answer, which leaves the splits where they were found."""
    if own is None:
        return True
    is_by_table = isinstance(drafted["train"], dict)
    return is_by_table or (own != {"depth": drafted.get("depth")} and drafted != {"train": "."})


def _as_splits(entries: list[Entry]) -> Iterator[str]:
    """Tables, then shards under one pattern, then folders and archives."""
    yield from (entry.path for entry in entries if entry.has_suffix((".txt", ".csv", ".tsv", ".list")))
    for suffix in (".tar", PARQUET_SUFFIX):
        if shards := [entry for entry in entries if entry.has_suffix(suffix)]:
            yield str(Path(shards[0].path).with_name(pattern_of([shard.name for shard in shards])))
    yield from (entry.path for entry in entries if entry.is_folder or entry.has_suffix(ARCHIVE_SUFFIXES[1:]))
