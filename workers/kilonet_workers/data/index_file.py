"""Writes and reads a split's index file, in the cache or in a pack. docs/formats.md gives the layout."""

import json
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import open_atomically
from kilonet.formats.migrations import known_version
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.split import Archive, Samples, Split

# Version 2 adds multi-label splits. Others are still written as version 1, which earlier releases read too.
FORMAT_VERSION = 2
# Every other field of Split is stored in the header, under its own name.
_NOT_IN_HEADER = ("samples", "provenance", "is_packed", "is_held_out", "stamps", "opened_ns")


def write_index(path: Path, split: Split, validity: object) -> None:
    """Writes the index atomically. `validity` is any JSON that lets a reader check that it is still current."""
    stored = {field.name: getattr(split, field.name) for field in fields(split) if field.name not in _NOT_IN_HEADER}
    version = FORMAT_VERSION if split.is_multi_label else 1
    header = json.dumps({"format_version": version, "split": stored, "validity": validity})
    with open_atomically(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **split.samples._asdict())


def read_index(path: Path) -> tuple[Split, Any]:
    """Returns the split and the `validity` that it was written with. Raises InputError if the file is damaged."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            known_version(header["format_version"], FORMAT_VERSION, str(path))
            samples = Samples(*(arrays[name] for name in Samples._fields))
        stored = header["split"]
        names, given_as = stored["classes"]
        typed = {
            "classes": Classes(tuple(names), given_as),
            "archives": tuple(Archive(*archive) for archive in stored["archives"]),
            "warnings": tuple(stored["warnings"]),
        }
        return Split(samples=samples, **stored | typed), header["validity"]
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a complete index ({error})") from None
