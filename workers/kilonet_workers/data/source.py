"""Opens the splits that --data, --val and any dataset.yaml name, and turns ambiguities into advice."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kilonet.errors import InputError
from kilonet.host.progress import progress
from kilonet_workers.data.ambiguity import Ambiguity, AmbiguousDataError, YamlKeys
from kilonet_workers.data.builder import SplitBuilder
from kilonet_workers.data.cache import WatchedFiles, cached_index
from kilonet_workers.data.dataset_yaml import FILE_NAME, as_lines, read_dataset_yaml
from kilonet_workers.data.forms.entries import Entry, on_disk
from kilonet_workers.data.forms.indexing import NoSuchSplitError, index_source
from kilonet_workers.data.forms.names import (
    ARCHIVE_SUFFIXES,
    PARQUET_SUFFIX,
    READ_SUFFIXES,
    TRAIN,
    VALIDATION,
    SplitAliases,
    split_role,
)
from kilonet_workers.data.forms.packed import open_packed
from kilonet_workers.data.forms.patterns import pattern_of
from kilonet_workers.data.forms.recognition import (
    SplitFiles,
    explicit_split_files,
    find_split_files,
    find_splits_folder,
)
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.forms.tree import Tree, absolute
from kilonet_workers.data.layout_guess import guess_layout
from kilonet_workers.data.split import Split
from kilonet_workers.data.unused_files import UnusedFiles, find_unused_files


class DataSource:
    """A data set as the user named it. It finds and indexes each split, and builds the errors that refuse one.

    With `rebuild`, cached results are ignored and made again.
    """

    def __init__(self, data: Path, val: Path | None = None, *, rebuild: bool = False) -> None:
        root, self._yaml, self._document = read_dataset_yaml(data)
        self._data, self._val, self._rebuild = data, val and absolute(val), rebuild
        self.tree = Tree(absolute(root), self._yaml.ignore or ())

    def open(self, aliases: SplitAliases, *, root_may_be_split: bool = False, needs_labels: bool = True) -> Split:
        """Finds and indexes one split, or raises NoSuchSplitError.

        With `root_may_be_split`, a root that holds no splits, such as a folder of class folders, is taken as this
        split.
        """
        tree, source = self._find_split(aliases, root_may_be_split)
        if source is None:
            raise NoSuchSplitError(on_disk(self.tree.root), aliases)
        is_given_by_val = self._val and aliases is VALIDATION
        split_keys = {} if is_given_by_val else self._yaml.keys_of(aliases[0])
        split_keys.pop("path", None)
        split = open_packed(source.entries, source.sidecars) or self._index(
            tree, source, aliases, self._yaml.shared_keys | split_keys, root_may_be_split, needs_labels
        )
        if needs_labels:
            self._refuse_unused_keys((aliases[0],), split_keys, [split])
        return split

    def find_unused_files(self, splits: Mapping[str, Split], *, skips_training: bool = False) -> UnusedFiles:
        """Finds the files that none of `splits` uses. Also refuses top-level dataset.yaml keys that had no effect."""
        if "train" in splits:
            self._refuse_unused_keys((), self._yaml.shared_keys, splits.values())
        return find_unused_files(
            self.tree, splits, self._yaml.ignore, rebuild=self._rebuild, skips_training=skips_training
        )

    def refuse(self, ambiguities: Sequence[Ambiguity]) -> None:
        """Raises InputError for the first of the ambiguities, if there are any."""
        if ambiguities:
            raise self._refusal(ambiguities[0])

    def refuse_training(self, train: Split) -> None:
        """Raises InputError if the training split has an ambiguity."""
        ambiguities = train.provenance.ambiguities
        if ambiguities and ambiguities[0].about_classes and ambiguities[0].about_layout:
            # The folders may not be the classes, so a table that labels all their images is the better advice.
            unused = find_unused_files(self.tree, {"train": train}, self._yaml.ignore, rebuild=self._rebuild)
            self.refuse([ambiguity for ambiguity in unused.ambiguities if ambiguity.fix and "train" in ambiguity.fix])
        self.refuse(ambiguities)

    @contextmanager
    def adding_advice(self) -> Iterator[None]:
        """Turns an AmbiguousDataError in the block into an InputError that shows the dataset.yaml to resolve it."""
        try:
            yield
        except AmbiguousDataError as error:
            raise self._refusal(error.ambiguity) from None

    def without_validation(self, error: InputError, alternative: str) -> InputError:
        """Adds advice to the error for a missing validation split.

        It offers a labelled test split if there is one, and always `alternative`, such as "give holdout=0.1".
        """
        for path in self._test_splits():
            with suppress(InputError):
                split = DataSource(self._data, path).open(VALIDATION)
                if split.labels.min() < split.labels.max():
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
                split = self.open(TRAIN, root_may_be_split=True)
                self.refuse_training(split)
                self.refuse(self.find_unused_files({"train": split}).ambiguities)
                advice = "give holdout=0.1, which sets a share aside for validation, or --val PATH"
                return InputError(
                    f"{self._data}: has no splits, but can be read as {split.form}. To train on it, {advice}"
                )
        if guess := self._guessed_layout:
            return self._error_with_yaml(f"{error}. If this is the layout", guess)
        return InputError(str(error)) if is_needed else None

    def _explicit_path(self, aliases: SplitAliases) -> Path | None:
        """The split's path, if --val or the dataset.yaml gives one."""
        if self._val and aliases is VALIDATION:
            return self._val
        path = self._yaml.keys_of(aliases[0]).get("path")
        return self.tree.resolve(path) if path else None

    def _find_split(self, aliases: SplitAliases, root_may_be_split: bool) -> tuple[Tree, SplitFiles | None]:
        if path := self._explicit_path(aliases):
            return self.tree, explicit_split_files(self.tree, path, aliases)
        # A path that is given for one split is not searched for the other, whatever its classes are called.
        other = self._yaml.keys_of("val" if aliases is TRAIN else "train").get("path")
        tree = self.tree.without(self.tree.resolve(other)) if other else self.tree
        return tree, find_split_files(
            tree, aliases, root_may_be_split=root_may_be_split and not (other and aliases is VALIDATION)
        )

    def _index(
        self,
        tree: Tree,
        source: SplitFiles,
        aliases: SplitAliases,
        keys: YamlKeys,
        root_may_be_split: bool,
        needs_labels: bool,
    ) -> Split:
        def build(watch: WatchedFiles) -> Split:
            with progress(f"indexing the {aliases[0]} split of {self._data}", None) as advance:
                scan = Scan(tree, watch, SplitBuilder(advance), aliases[0], keys, needs_labels)
                try:
                    return replace(index_source(scan, source, aliases, root_may_be_split), provenance=scan.provenance)
                except NoSuchSplitError:
                    raise
                except InputError:
                    # The reader carried on past an ambiguity, which is the likely cause.
                    if needs_labels and (ambiguities := scan.provenance.ambiguities):
                        raise ambiguities[0].as_error() from None
                    raise

        # The key holds everything that decides the index, apart from the files' contents.
        paths = [
            [entry.path for entry in entries]
            for entries in (source.entries, source.sidecars, source.parents, source.list_bases)
        ]
        flags = (
            source.is_whole_set,
            source.is_whole_set and root_may_be_split,
            source.is_chosen,
            source.within,
            source.ambiguities,
        )
        key = paths, flags, aliases, needs_labels, keys, tree.identity, READ_SUFFIXES
        return cached_index(key, build, rebuild=self._rebuild)

    def _refuse_unused_keys(self, key_path: tuple[str, ...], keys: YamlKeys, splits: Iterable[Split]) -> None:
        splits = list(splits)
        for key in keys:
            if self._document and not any(key in split.provenance.keys for split in splits):
                forms = " and ".join(dict.fromkeys(split.form for split in splits))
                raise self._document.error((*key_path, key), f"has no effect on {forms}; leave it out")

    def _test_splits(self) -> list[Path]:
        """The paths that could be a test split, the likeliest first."""
        with suppress(InputError):
            splits_folder = find_splits_folder(self.tree, self.tree.top(), [], [])
            marked = [
                entry for entry in (splits_folder.contents if splits_folder else ()) if split_role(entry.stem) == "test"
            ]
            return [Path(path) for path in _split_paths(marked)]
        return []

    @cached_property
    def _guessed_layout(self) -> YamlKeys | None:
        """A guess at a dataset.yaml for this layout. None if there is none, or if the user has named the splits."""
        root = on_disk(self.tree.root)
        can_guess = (root.is_folder or root.has_suffix(ARCHIVE_SUFFIXES)) and not self._yaml.names_splits
        return guess_layout(self.tree) if can_guess else None

    def _refusal(self, ambiguity: Ambiguity) -> InputError:
        if ambiguity.about_layout and (guess := self._guessed_layout) and _says_more(guess, ambiguity.fix):
            return self._error_with_yaml(f"{ambiguity.problem}. If this is the layout", guess)
        problem = f"{ambiguity.problem}. {ambiguity.fix_intro}" if ambiguity.fix_intro else ambiguity.problem
        return self._error_with_yaml(problem, ambiguity.fix) if ambiguity.fix else InputError(problem)

    def _error_with_yaml(self, problem: str, keys: YamlKeys) -> InputError:
        """An error whose notes are a whole dataset.yaml: the user's own keys, with `keys` merged in."""
        merged: YamlKeys = self._yaml.model_dump(exclude_none=True) | {"root": str(self.tree.root)}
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


def _says_more(guess: YamlKeys, fix: YamlKeys | None) -> bool:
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
