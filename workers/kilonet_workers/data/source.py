"""Opens the splits that --data, --val and any dataset.yaml name, and turns ambiguities into advice."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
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
    """A data set as the user named it. It finds and indexes each split, and builds the errors that refuse one.

    With `rebuild`, cached results are ignored and made again.
    """

    def __init__(self, data: Path, val: Path | None = None, *, afresh: bool = False) -> None:
        root, self._yaml, self._document = read_description(data)
        self._data, self._val, self._afresh = data, val and absolute(val), afresh
        self.tree = Tree(absolute(root), self._yaml.ignore or ())

    def open(self, words: Words, *, may_be_the_split: bool = False, needs_labels: bool = True) -> Split:
        """Finds and indexes one split, or raises NoSuchSplitError.

        With `root_may_be_split`, a root that holds no splits, such as a folder of class folders, is taken as this
        split.
        """
        tree, source = self._find_split(words, may_be_the_split)
        if source is None:
            raise NoSuchSplitError(on_disk(self.tree.root), words)
        is_given_by_val = self._val and words is VALIDATION
        split_keys = {} if is_given_by_val else self._yaml.own_keys(words[0])
        split_keys.pop("path", None)
        split = open_packed(source.entries, source.nearby) or self._index(
            tree, source, words, self._yaml.shared_keys | split_keys, may_be_the_split, needs_labels
        )
        if needs_labels:
            self._refuse_unused_keys((words[0],), split_keys, [split])
        return split

    def survey(self, splits: Mapping[str, Split], *, skips_training: bool = False) -> Survey:
        """Finds the files that none of `splits` uses. Also refuses top-level dataset.yaml keys that had no effect."""
        if "train" in splits:
            self._refuse_unused_keys((), self._yaml.shared_keys, splits.values())
        return survey(self.tree, splits, self._yaml.ignore, afresh=self._afresh, skips_training=skips_training)

    def refuse(self, doubts: Sequence[Doubt]) -> None:
        """Raises InputError for the first of the ambiguities, if there are any."""
        if doubts:
            raise self._refusal(doubts[0])

    def refuse_training(self, train: Split) -> None:
        """Raises InputError if the training split has an ambiguity."""
        doubts = train.reading.doubts
        if doubts and doubts[0].is_of_classes and doubts[0].is_of_layout:
            # The folders may not be the classes, so a table that labels all their images is the better advice.
            unused = survey(self.tree, {"train": train}, self._yaml.ignore, afresh=self._afresh)
            self.refuse([doubt for doubt in unused.doubts if doubt.fix and "train" in doubt.fix])
        self.refuse(doubts)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns an AmbiguousDataError in the block into an InputError that shows the dataset.yaml to resolve it."""
        try:
            yield
        except UnclearError as error:
            raise self._refusal(error.doubt) from None

    def without_validation(self, error: InputError, alternative: str) -> InputError:
        """Adds advice to the error for a missing validation split.

        It offers a labelled test split if there is one, and always `alternative`, such as "give holdout=0.1".
        """
        for path in self._test_splits():
            with suppress(InputError):
                split = DataSource(self._data, path).open(VALIDATION)
                if len(set(split.labels.tolist())) > 1:
                    advice = f"To validate on its test split, give --val {shlex.quote(str(path))}"
                    return InputError(f"{error}. {advice}; or {alternative}")
        if "val" in (guess := self._guessed_layout or {}):
            return self._error_with_yaml(f"{error}. Either {alternative}; or to validate on its test split", guess)
        return InputError(f"{error}. Name one with --val, or {alternative}")

    def without_training(self, error: NoSuchSplitError, is_needed: bool = True) -> InputError | None:
        """The error for a missing training split, with advice on how the data could be read.

        Returns None if the split is not needed and nothing looks like one.
        """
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
        if guess := self._guessed_layout:
            return self._error_with_yaml(f"{error}. If this is the layout", guess)
        return InputError(str(error)) if is_needed else None

    def _explicit_path(self, words: Words) -> Path | None:
        """The split's path, if --val or the dataset.yaml gives one."""
        if self._val and words is VALIDATION:
            return self._val
        path = self._yaml.own_keys(words[0]).get("path")
        return self.tree.place(path) if path else None

    def _find_split(self, words: Words, may_be_the_split: bool) -> tuple[Tree, Source | None]:
        if path := self._explicit_path(words):
            return self.tree, named_source(self.tree, path, words)
        # A path that is given for one split is not searched for the other, whatever its classes are called.
        other = self._yaml.own_keys("val" if words is TRAIN else "train").get("path")
        tree = self.tree.without(self.tree.place(other)) if other else self.tree
        return tree, find_source(tree, words, may_be_the_split=may_be_the_split and not (other and words is VALIDATION))

    def _index(
        self, tree: Tree, source: Source, words: Words, keys: Keys, may_be_the_split: bool, needs_labels: bool
    ) -> Split:
        def build(watch: Watch) -> Split:
            with progress(f"indexing the {words[0]} split of {self._data}", None) as advance:
                scan = Scan(tree, watch, SplitBuilder(advance), words[0], keys, needs_labels)
                try:
                    return replace(index_source(scan, source, words, may_be_the_split), reading=scan.reading)
                except NoSuchSplitError:
                    raise
                except InputError:
                    # The reader carried on past an ambiguity, which is the likely cause.
                    if needs_labels and (doubts := scan.reading.doubts):
                        raise doubts[0].as_error() from None
                    raise

        # The key holds everything that decides the index, apart from the files' contents.
        paths = [
            [entry.path for entry in entries]
            for entries in (source.entries, source.nearby, source.homes, source.list_bases)
        ]
        flags = (
            source.is_whole_set,
            source.is_whole_set and may_be_the_split,
            source.is_chosen,
            source.within,
            source.doubts,
        )
        key = paths, flags, words, needs_labels, keys, tree.identity, READ_SUFFIXES
        return cached_index(key, build, afresh=self._afresh)

    def _refuse_unused_keys(self, key_path: tuple[str, ...], keys: Keys, splits: Iterable[Split]) -> None:
        splits = list(splits)
        for key in keys:
            if self._document and not any(key in split.reading.keys for split in splits):
                forms = " and ".join(dict.fromkeys(split.form for split in splits))
                raise self._document.error((*key_path, key), f"has no effect on {forms}; leave it out")

    def _test_splits(self) -> list[Path]:
        """The paths that could be a test split, the likeliest first."""
        with suppress(InputError):
            home = find_home(self.tree, self.tree.top(), [], [])
            marked = [entry for entry in (home.contents if home else ()) if role_of(entry.stem) == "test"]
            return [Path(path) for path in _split_paths(marked)]
        return []

    @cached_property
    def _guessed_layout(self) -> Keys | None:
        """A guess at a dataset.yaml for this layout. None if there is none, or if the user has named the splits."""
        root = on_disk(self.tree.root)
        can_guess = (root.is_folder or root.has_suffix(ARCHIVE_SUFFIXES)) and not self._yaml.names_splits
        return propose(self.tree) if can_guess else None

    def _refusal(self, doubt: Doubt) -> InputError:
        if doubt.is_of_layout and (guess := self._guessed_layout) and _says_more(guess, doubt.fix):
            return self._error_with_yaml(f"{doubt.problem}. If this is the layout", guess)
        problem = f"{doubt.problem}. {doubt.choice}" if doubt.choice else doubt.problem
        return self._error_with_yaml(problem, doubt.fix) if doubt.fix else InputError(problem)

    def _error_with_yaml(self, problem: str, keys: Keys) -> InputError:
        """An error whose notes are a whole dataset.yaml: the user's own keys, with `keys` merged in."""
        merged: Keys = self._yaml.model_dump(exclude_none=True) | {"root": str(self.tree.root)}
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


def _says_more(guess: Keys, fix: Keys | None) -> bool:
    """Whether the guessed layout adds to an ambiguity's own fix, which leaves the splits where they were found."""
    if fix is None:
        return True
    is_by_table = isinstance(guess["train"], dict)
    return is_by_table or (fix != {"depth": guess.get("depth")} and guess != {"train": "."})


def _split_paths(entries: list[Entry]) -> Iterator[str]:
    """Paths for --val among these entries: tables, then shards as one pattern, then folders and archives."""
    yield from (entry.path for entry in entries if entry.has_suffix((".txt", ".csv", ".tsv", ".list")))
    for suffix in (".tar", PARQUET_SUFFIX):
        if shards := [entry for entry in entries if entry.has_suffix(suffix)]:
            yield str(Path(shards[0].path).with_name(pattern_of([shard.name for shard in shards])))
    yield from (entry.path for entry in entries if entry.is_folder or entry.has_suffix(ARCHIVE_SUFFIXES[1:]))
