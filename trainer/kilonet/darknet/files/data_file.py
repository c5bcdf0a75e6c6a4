"""Darknet's .data file, which names a data set's lists and labels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kilonet.darknet.cfg.syntax import MAX_BYTES, Options, parse_sections
from kilonet.errors import InputError, RecipeUse, raise_problems
from kilonet.formats.files import MAX_CLASSES, read_class_names
from kilonet.host.text import read_limited

_WITHOUT_EFFECT = ("backup", "top", "results", "eval", "map", "tree", "leaves", "test")


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() == ".data" and not path.is_dir()


@dataclass(frozen=True)
class DataFile:
    """A parsed .data file, which finds and reads the files that it names."""

    path: Path
    options: Options

    @staticmethod
    def read(path: Path) -> "DataFile":
        options, *others = parse_sections(read_limited(path, MAX_BYTES, "a .data file"), str(path), "data")
        if others:
            raise InputError(f"{others[0].location}: a .data file has keys such as train= and labels=, and no sections")
        options.ignore(("classes", "train", "valid", "labels", "names", *_WITHOUT_EFFECT))
        options.finish(unknown=RecipeUse.RUN)
        raise_problems(options.problems, RecipeUse.RUN)
        return DataFile(path, options)

    @property
    def folders(self) -> list[Path]:
        """Where a relative path may start. Darknet tries only the first; the others find a project that was moved."""
        return list(dict.fromkeys([Path.cwd(), self.path.absolute().parent, self.path.resolve().parent.parent]))

    def file(self, key: str) -> Path | None:
        """The file that a key names, or None if the key is absent. Raises InputError if there is no such file."""
        if (written := self.options.text(key)) is None:
            return None
        for spelling in (written, written.partition(" #")[0].strip()):
            for folder in self.folders:
                if _is_file(path := folder / spelling.strip('"').replace("\\", "/")):
                    return path
        where = "" if written.startswith("/") else f" in {', '.join(map(str, self.folders))}"
        raise self.options.error(key, f"there is no file {written}{where}")

    def labels_file(self) -> Path:
        if not (path := self.file("labels") or self.file("names")):
            raise InputError(f"{self.path}: needs labels=, a file with one class a line")
        return path

    def labels(self) -> tuple[str, ...]:
        """The strings that images' paths are matched against, in class order."""
        labels = self._names_in(path := self.labels_file())
        label, count = Counter(labels).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path}: names '{label}' {count} times, so an image with that label has several classes")
        return labels

    def display_names(self) -> tuple[str, ...]:
        """The names to show for the classes, or an empty tuple if they are the labels."""
        path, labels = self.file("names"), self.labels()
        names = self._names_in(path, len(labels)) if path else labels
        return () if names == labels else names

    def _names_in(self, path: Path, count: int | None = None) -> tuple[str, ...]:
        """Reads a list of names. As in Darknet, lines past the number of classes are ignored."""
        names = read_class_names(path)
        count = count or self.options.integer("classes", max(len(names), 1))
        if not 0 < count <= MAX_CLASSES:
            raise self.options.error("classes", f"should be from 1 to {MAX_CLASSES:,}")
        if len(names) < count:
            raise InputError(f"{path}: has {len(names)} names, but {self.path} has {count} classes")
        return names[:count]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # the name is too long
        return False
