"""The schema of dataset.yaml, in which a user says where a data set's splits are and how to read them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from kilonet.config.documents import Document, read_document
from kilonet.config.section import Section
from kilonet_workers.data.ambiguity import YamlKeys
from kilonet_workers.data.forms.entries import MAX_DEPTH

FILE_NAME = "dataset.yaml"


def _with_one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if groups != 1:
        raise ValueError("should have one group in parentheses, which is the class")
    return pattern


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class _SharedKeys(Section):
    """The keys that may be given for one split, or at the top level for both."""

    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | Literal["all"] | None = None
    name_pattern: Annotated[str, AfterValidator(_with_one_group)] | None = None
    path_column: Text | None = None
    label_column: Text | None = None
    label_columns: Annotated[list[Text], Field(min_length=2)] | None = None
    label_separator: Text | None = None
    keep_unlisted: bool | None = None
    suffix: Text | None = None
    label_type: Literal["name", "index"] | None = None
    first_index: Annotated[int, Field(ge=0, le=1)] | None = None


class SplitKeys(_SharedKeys):
    """The keys under `train` or `val`."""

    path: Text | None = None
    images: Text | None = None
    labels: Text | None = None
    where: dict[str, Texts] | None = None


NamedSplit = Annotated[SplitKeys, BeforeValidator(lambda given: {"path": given} if isinstance(given, str) else given)]


class DatasetYaml(_SharedKeys):
    """A whole dataset.yaml. docs/data.md explains each key."""

    root: Text | None = None
    train: NamedSplit | None = None
    val: NamedSplit | None = None
    classes: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    ignore: Texts | None = None
    multi_label: bool | None = None

    @property
    def shared_keys(self) -> YamlKeys:
        """The top-level keys that apply to both splits."""
        return self.model_dump(exclude_none=True, include={*_SharedKeys.model_fields, "classes", "multi_label"})

    def keys_of(self, split_name: str) -> YamlKeys:
        """The keys under "train" or "val"."""
        split = self.train if split_name == "train" else self.val
        return split.model_dump(exclude_none=True) if split else {}

    @property
    def names_splits(self) -> bool:
        return any(split and split.path for split in (self.train, self.val))


def read_dataset_yaml(data: Path) -> tuple[Path, DatasetYaml, Document | None]:
    """Returns the data set's root, its dataset.yaml, and that file's source for error messages.

    `data` is a dataset.yaml, a folder that holds one, or a root without one, which gets an empty DatasetYaml.
    """
    file = data if data.suffix.lower() in (".yaml", ".yml") else data / FILE_NAME
    if file is not data and not os.path.isfile(file):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        return data, DatasetYaml(), None
    # As text, or a class called no or 007 would become false or 7.
    document = read_document(file, as_text=True)
    description = document.check(DatasetYaml, document.content)
    for key_path, keys in (((), description), (("train",), description.train), (("val",), description.val)):
        for key in ("label_separator", "keep_unlisted"):
            if getattr(keys, key, None) and not description.multi_label:
                raise document.error((*key_path, key), "is for images with several labels; add multi_label: true")
    return file.parent / os.path.expanduser(description.root or ""), description, document  # noqa: PTH111


def as_lines(keys: YamlKeys) -> list[str]:
    """Formats keys as YAML with one line for each, in ASCII, so that it can be copied from any terminal."""
    lines = []
    for key in dict.fromkeys(("root", "train", "val", *keys)):
        if key in keys:
            value = keys[key]
            if isinstance(value, dict) and value.keys() == {"path"}:
                value = value["path"]
            flow = yaml.safe_dump({key: value}, default_flow_style=True, sort_keys=False, width=1 << 30)
            lines.append(flow.strip()[1:-1])
    return lines
