"""dataset.yaml, in which a user says where a data set's splits are and how to read them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from kilonet.config.documents import Document, read_document
from kilonet.config.section import Section
from kilonet_workers.data.doubts import Keys
from kilonet_workers.data.forms.entries import MAX_DEPTH

FILE_NAME = "dataset.yaml"


def _with_one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if groups != 1:
        raise ValueError("should have one group in brackets, which is the class")
    return pattern


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class _ReadingKeys(Section):
    """At the top they hold for both splits."""

    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | Literal["all"] | None = None
    name_pattern: Annotated[str, AfterValidator(_with_one_group)] | None = None
    path_column: Text | None = None
    label_column: Text | None = None
    suffix: Text | None = None
    label_type: Literal["name", "index"] | None = None
    first_index: Annotated[int, Field(ge=0, le=1)] | None = None


class SplitKeys(_ReadingKeys):
    path: Text | None = None
    images: Text | None = None
    labels: Text | None = None
    where: dict[str, Texts] | None = None


NamedSplit = Annotated[SplitKeys, BeforeValidator(lambda given: {"path": given} if isinstance(given, str) else given)]


class Description(_ReadingKeys):
    root: Text | None = None
    train: NamedSplit | None = None
    val: NamedSplit | None = None
    classes: Text | Annotated[list[Text], Field(min_length=2)] | None = None
    ignore: Texts | None = None

    @property
    def shared_keys(self) -> Keys:
        return self.model_dump(exclude_none=True, include={*_ReadingKeys.model_fields, "classes"})

    def own_keys(self, split_word: str) -> Keys:
        own = self.train if split_word == "train" else self.val
        return own.model_dump(exclude_none=True) if own else {}

    @property
    def names_splits(self) -> bool:
        return any(own and own.path for own in (self.train, self.val))


def read_description(data: Path) -> tuple[Path, Description, Document | None]:
    """The data set's root, and what is said of it. `data` is that root, a dataset.yaml, or a folder with one."""
    file = data if data.suffix.lower() in (".yaml", ".yml") else data / FILE_NAME
    if file is not data and not os.path.isfile(file):  # noqa: PTH113  (pathlib's raises on a name that is too long)
        return data, Description(), None
    # As text, or a class called no or 007 would become false or 7.
    document = read_document(file, as_text=True)
    description = document.check(Description, document.content)
    return file.parent / os.path.expanduser(description.root or ""), description, document  # noqa: PTH111


def as_lines(keys: Keys) -> list[str]:
    """A line for each key, in ASCII, so that it can be copied from any terminal."""
    order = list(dict.fromkeys(("root", "train", "val", *keys)))
    short = {key: keys[key] for key in order if key in keys}
    short |= {key: own["path"] for key, own in short.items() if isinstance(own, dict) and own.keys() == {"path"}}
    flows = (
        yaml.safe_dump(dict([item]), default_flow_style=True, sort_keys=False, width=1 << 30) for item in short.items()
    )
    return [flow.strip()[1:-1] for flow in flows]
