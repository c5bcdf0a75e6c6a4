"""The reader for Parquet files, as Hugging Face writes them.

Reading one image would decompress a whole row group, so each file is converted once into the cache.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from kilonet.errors import InputError
from kilonet.host.cache import cache_folder
from kilonet_workers.data.ambiguity import AmbiguousDataError, first_few
from kilonet_workers.data.cache import check_room_to_convert, converted
from kilonet_workers.data.classes import class_index
from kilonet_workers.data.forms.archives import check_regular
from kilonet_workers.data.forms.class_lists import class_list
from kilonet_workers.data.forms.entries import Entry
from kilonet_workers.data.forms.labels import Labels
from kilonet_workers.data.forms.names import as_file_name
from kilonet_workers.data.forms.scan import CLASS_LISTS, Scan
from kilonet_workers.data.forms.shards import flag_missing_shards
from kilonet_workers.data.forms.tables import LABEL_HEADINGS, heading
from kilonet_workers.data.location import Location
from kilonet_workers.data.split import Split

logger = logging.getLogger(__name__)

_IMAGE_COLUMNS = ("image", "img", "jpg")
_LABEL_COLUMNS = ("label", "labels", "cls", "fine_label", *LABEL_HEADINGS[1:])
_ROWS_AT_ONCE = 256
_TABLE_OFFSET_BYTES = 8


def index_parquet(scan: Scan, source: str, files: Sequence[Entry], is_chosen: bool = False) -> Split:
    """Indexes Parquet files, converting them first. With `is_chosen`, the user picked them, so none is missing."""
    if files[0].location.member:
        raise InputError(f"{files[0]}: Parquet cannot be read inside an archive; unpack {files[0].location.origin}")
    for file in files:
        check_regular(file)
    if not is_chosen:
        flag_missing_shards(scan, files)
    columns = scan.setting("path_column"), scan.setting("label_column")
    variant = ascii(columns) if any(columns) else ""
    check_room_to_convert([file.path for file in files], variant)
    labels, tables = Labels(scan), []
    for file in files:
        path = scan.used(file).path
        copy = converted(path, partial(_convert, path, columns, announce=file is files[0]), variant)
        offset, table = 0, _table_of(copy)
        for name, size, label in table["rows"]:
            location = Location(str(copy), offset, size, as_file_name(name), path)
            cell = tuple(map(str, label)) if isinstance(label, list) else str(label)
            scan.builder.add(location.member, labels.number(cell, location), location)
            offset += size
        values = (value for *_, label in table["rows"] for value in (label if isinstance(label, list) else [label]))
        if (first := next(values, None)) is not None:
            tables.append((file, isinstance(first, str), table["names"]))
        if tables and tables[-1][1:] != tables[0][1:]:
            raise InputError(
                f"{file}: names or numbers its classes differently from {tables[0][0]}. Keep one set of files"
            )
    _, are_names, hints = tables[0] if tables else (None, False, [])
    labels.listed = class_list(scan, None if are_names else CLASS_LISTS)
    if scan.keys.get("multi_label") is False and len(labels.texts) < len(labels.numbers):
        raise InputError(f"{source}: has a list of labels for each image, so leave out multi_label: false")
    labels.flag_several_labels()
    form = "1 Parquet file" if len(files) == 1 else f"{len(files)} Parquet files"
    by_index = {str(index): name for index, name in enumerate(hints)}
    return labels.finish(source, form, "the Parquet files' label column", "name" if are_names else "index", by_index)


def _convert(path: str, columns: tuple[str | None, str | None], copy: BinaryIO, announce: bool) -> None:
    """Writes the images end to end, then a JSON table of their names, sizes and labels, then that table's offset."""
    with _parquet_errors(path):
        from pyarrow.parquet import ParquetFile

        file = ParquetFile(path)
    present = file.schema_arrow.names
    image = _column(path, present, [columns[0]] if columns[0] else _IMAGE_COLUMNS, "path_column")
    label = _column(path, present, [columns[1]] if columns[1] else _LABEL_COLUMNS, "label_column")
    if announce:
        logger.info(
            f"Parquet allows no random access, so {path} and the rest of its split "
            f"are converted once into {cache_folder()}"
        )
    rows = []
    for number, row in enumerate(_rows(path, file, [image, label])):
        cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
        if not isinstance(cell.get("bytes"), bytes) and row[image] is not None:
            raise InputError(f"{path}, row {number}: column '{image}' should hold the image's bytes, not a reference")
        value = _label_in(row[label], f"{path}, row {number}, column '{label}'")
        rows.append((str(cell.get("path") or f"row {number}"), copy.write(cell["bytes"] or b""), value))
    table_offset, table = copy.tell(), {"rows": rows, "names": _class_names(file.schema_arrow.metadata, label)}
    copy.write(json.dumps(table).encode() + table_offset.to_bytes(_TABLE_OFFSET_BYTES))


def _label_in(value: Any, where: str) -> Any:
    """A class name or index, or a list of either. A list may also have a 0 or 1 of any type for each class."""
    if isinstance(value, list):
        return [_label_in(int(item) if item in (0, 1) else item, where) for item in value]
    return value if isinstance(value, str) else class_index(str(value), where)


def _table_of(copy: Path) -> Any:
    with copy.open("rb") as file:
        file.seek(-_TABLE_OFFSET_BYTES, 2)
        file.seek(int.from_bytes(file.read()))
        return json.loads(file.read()[:-_TABLE_OFFSET_BYTES])


def _rows(path: str, file: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    with _parquet_errors(path):
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns):
            yield from batch.to_pylist()


def _column(path: str, present: Sequence[str], known: Sequence[str], key: str) -> str:
    for name in known:
        for column in present:
            if heading(column) == heading(name):
                return column
    guess = present[0 if key == "path_column" else -1]
    problem = f"{path}: has no column named {first_few(known)}; it has {first_few(present, 12)}. If it is {guess}"
    raise AmbiguousDataError(problem, {key: guess})


def _class_names(metadata: Any, column: str) -> list[str]:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature  # a list of labels has either form
        return list(map(str, feature.get("feature", feature)["names"]))
    return []


@contextmanager
def _parquet_errors(path: str) -> Iterator[None]:
    """Turns pyarrow's errors, or its absence, into an InputError."""
    try:
        yield
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow; pip install '.[parquet]'") from None
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path}: not a complete Parquet file: {error}") from None
