"""Parquet, as Hugging Face writes it. Reading one image would inflate a whole row group, so files are converted."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kilonet.cache import cache_folder
from kilonet.errors import InputError
from kilonet_workers.data.cache import check_room_to_convert, converted
from kilonet_workers.data.classes import Classes, class_index
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.scan import Scan
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split
from kilonet_workers.terminal import complain

_IMAGE_COLUMNS = ("image", "img", "jpg")
_LABEL_COLUMNS = ("label", "labels", "cls", "fine_label")
_ROWS_AT_ONCE = 256
_TABLE_PLACE_BYTES = 8


def index_parquet(scan: Scan, source: str, files: Sequence[Entry]) -> Split:
    names: dict[str, int] = {}
    hints: list[str] = []
    if files[0].location.member:
        raise InputError(f"{files[0]}: Parquet cannot be read inside an archive; unpack {files[0].location.origin}")
    check_room_to_convert([file.location.path for file in files])
    expected = re.search(r"-of-(\d{1,9})", files[0].name)
    if expected and int(expected[1]) > len(files):
        raise InputError(
            f"only {len(files)} of {int(expected[1])} files like {files[0]} are there; "
            f"fetch the others, or take {expected[0]} out of the names to use only these"
        )
    for file in files:
        path = scan.look_at(file).location.path
        copy = converted(path, partial(_convert, path, announce=file is files[0]))
        offset, table = 0, _table_of(copy)
        for name, size, label in table["rows"]:
            index = names.setdefault(label, len(names)) if isinstance(label, str) else label
            scan.builder.add(name, index, Location(str(copy), offset, size, name, path))
            offset += size
        hints = hints or table["names"]
    form = f"{len(files)} Parquet file{'s' * (len(files) > 1)}"
    if names:
        ranks = {name: rank for rank, name in enumerate(sorted(names))}
        labels = np.array([ranks[name] for name in names])[np.array(scan.builder.labels)]
        return scan.builder.finish(source, form, Classes(tuple(ranks)), labels)
    listed = scan.listed_classes()
    if not listed.names and hints and len(set(hints)) == len(hints):
        listed = Classes(tuple(hints), "hints")
    return scan.builder.finish(source, form, listed)


def _convert(path: str, copy: BinaryIO, announce: bool) -> None:
    """Writes the images end to end, then their table as JSON, then the table's place."""
    with _reading(path):
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(path)
    image, label = (_column(path, file.schema_arrow.names, known) for known in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
    if announce:
        complain(f"Parquet allows no random access, so {path} and its like are converted once into {cache_folder()}")
    rows = []
    for number, row in enumerate(_rows(path, file, [image, label])):
        cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
        if not isinstance(cell.get("bytes"), bytes) and row[image] is not None:
            raise InputError(f"{path}, row {number}: column '{image}' should hold the image's bytes, not a reference")
        value = row[label]
        value = value if isinstance(value, str) else class_index(str(value), f"{path}, row {number}, column '{label}'")
        rows.append((str(cell.get("path") or f"row {number}"), copy.write(cell["bytes"] or b""), value))
    place, table = copy.tell(), {"rows": rows, "names": _class_names(file.schema_arrow.metadata, label)}
    copy.write(json.dumps(table).encode() + place.to_bytes(_TABLE_PLACE_BYTES))


def _table_of(copy: Path) -> Any:
    with copy.open("rb") as file:
        file.seek(-_TABLE_PLACE_BYTES, 2)
        file.seek(int.from_bytes(file.read()))
        return json.loads(file.read()[:-_TABLE_PLACE_BYTES])


def _rows(path: str, file: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    with _reading(path):
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns):
            yield from batch.to_pylist()


def _column(path: str, present: Sequence[str], known: Sequence[str]) -> str:
    for name in known:
        for column in present:
            if column.lower() == name:
                return column
    raise InputError(f"{path}: has no column named {' or '.join(known)}; it has {', '.join(present)}")


def _class_names(metadata: Any, column: str) -> list[str]:
    with suppress(KeyError, TypeError, ValueError):
        return list(map(str, json.loads(metadata[b"huggingface"])["info"]["features"][column]["names"]))
    return []


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow; pip install '.[parquet]'") from None
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path}: not a whole Parquet file: {error}") from None
