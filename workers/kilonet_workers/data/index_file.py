"""A split's index as a file, in the cache or beside packed shards. docs/formats.md gives the layout."""

import json
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kilonet.errors import InputError
from kilonet.formats.files import publishing
from kilonet_workers.data.classes import Classes
from kilonet_workers.data.split import Archive, Samples, Split

FORMAT_VERSION = 1
_LEFT_OUT = ("samples", "reading", "is_packed", "is_held_out", "stamps", "opened_ns")


def write_index(path: Path, split: Split, validity: object) -> None:
    """`validity` is whatever its reader needs to tell whether the index still holds."""
    described = {field.name: getattr(split, field.name) for field in fields(split) if field.name not in _LEFT_OUT}
    header = json.dumps({"format_version": FORMAT_VERSION, "split": described, "validity": validity})
    with publishing(path) as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **split.samples._asdict())


def read_index(path: Path) -> tuple[Split, Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if (version := header["format_version"]) != FORMAT_VERSION:
                raise InputError(f"{path}: has format version {version}, so it needs a newer kilonet")
            samples = Samples(*(arrays[name] for name in Samples._fields))
        described = header["split"]
        names, given_as = described["classes"]
        typed = {
            "classes": Classes(tuple(names), given_as),
            "archives": tuple(Archive(*archive) for archive in described["archives"]),
            "warnings": tuple(described["warnings"]),
        }
        return Split(samples=samples, **described | typed), header["validity"]
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, NotImplementedError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a whole index ({error})") from None
