"""What the name of a file or folder says about it: which split it belongs to, and what kind of file it is."""

import os
import re
from collections import Counter
from importlib.util import find_spec
from typing import Literal

from kilonet.host.formatting import counted
from kilonet.images import decoding

# The names that one split goes by, such as TRAIN. The first is the one that kilonet uses.
SplitAliases = tuple[str, ...]
# The split that a file or folder is named for. "mixed" means several, as in train_val.
SplitRole = Literal["train", "val", "test", "mixed"]

TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation")
TEST = ("test", "testing", "eval", "evaluation", "dev", "holdout", "pred", "prediction", "unlabeled", "unlabelled")

GZIP_SUFFIXES = (".tar.gz", ".tgz")
ARCHIVE_SUFFIXES = (".tar", ".zip", *GZIP_SUFFIXES)
LIST_SUFFIXES = (".txt", ".list", ".lst", ".csv", ".tsv")
TABLE_SUFFIXES = (*LIST_SUFFIXES, ".jsonl", ".json", ".mat")
DEFINITE_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")  # always tables, where a .txt or a .json may be anything
PARQUET_SUFFIX = ".parquet"

# The image formats that kilonet recognises but cannot read, by suffix.
UNSUPPORTED_IMAGES = {
    suffix: kind
    for kind, suffixes in {
        "HEIC": () if find_spec("pillow_heif") else decoding.HEIC_SUFFIXES,
        "JPEG 2000": (".jp2", ".j2k", ".jpx", ".jpf"),
        "JPEG XL": (".jxl",),
        "DICOM": (".dcm", ".dicom"),
        "NIfTI": (".nii",),
        "camera raw": (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
        "SVG": (".svg",),
        "Photoshop": (".psd",),
        "OpenEXR": (".exr",),
        "FITS": (".fits", ".fit"),
        "whole-slide": (".svs", ".ndpi"),
        **{
            suffix[1:].upper(): (suffix,) for suffix in (".tga", ".pcx", ".pbm", ".pnm", ".qoi", ".hdr", ".dds", ".mpo")
        },
    }.items()
    for suffix in suffixes
}
READ_SUFFIXES = tuple(suffix for suffix in decoding.IMAGE_SUFFIXES if suffix not in UNSUPPORTED_IMAGES)
IMAGE_SUFFIXES = (*READ_SUFFIXES, *UNSUPPORTED_IMAGES)

_OTHER_FORMS = {
    "TFRecord": r".*\.tfrec(ords?)?(-\d+-of-\d+)?|[^.]*-\d+-of-\d+",
    "RecordIO": r".*\.rec",
    "LMDB": r".*\.l?mdb",
    "HDF5": r".*\.(h5|hdf5)",
    "NumPy": r".*\.np[yz]",
    "Arrow": r".*\.arrow",
    "FFCV": r".*\.(beton|ffcv)",
    "IDX": r".*idx\d-ubyte(\.gz)?",
    "pickle": r"(data|test)_batch(_\d+)?|.*\.(pkl|pickle|pt)",
    "video": r".*\.(mp4|avi|mov|mkv|webm)",
}
_OTHER_FORM = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _OTHER_FORMS.items()))
_ROLES: dict[str, SplitRole] = {
    **dict.fromkeys((*TRAIN, "trainval"), "train"),
    **dict.fromkeys(VALIDATION, "val"),
    **dict.fromkeys(TEST, "test"),
}
IMAGE_FOLDERS = ("images", "imgs", "jpegimages")
ANNOTATION_FOLDERS = ("annotations", "annotation", "segmentations")
_CONTAINERS = {
    *IMAGE_FOLDERS,
    *ANNOTATION_FOLDERS,
    *("image", "img", "jpg", "data", "dataset", "labels", "masks", "meta", "metadata", "lists", "devkit"),
}


def split_role(name: str) -> SplitRole | None:
    """The split that a name refers to, with any prefix or suffix: seg_train, trainLabels, valset, Final_Test."""
    words = (re.sub("(set|data|images|imgs|labels|list)$", "", word) for word in _words_of(name))
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return "mixed" if len(roles) > 1 else next(iter(roles), None)


def split_role_in_path(path: str) -> SplitRole | None:
    """The split named by the last component of the path that names one."""
    return next(filter(None, map(split_role, reversed(path.split("/")))), None)


def affixes_of(name: str) -> tuple[str, ...]:
    """The words of a name other than a split's: ("seg",) for seg_train."""
    return tuple(word for word in _words_of(name) if word not in _ROLES)


def is_container(name: str) -> bool:
    """Whether a folder's name says what kind of files it holds, such as images or masks, and so is not a class."""
    return re.sub(r"[\W\d_]", "", name.lower()) in _CONTAINERS


def holds_annotations(name: str) -> bool:
    """Whether a name suggests masks or annotations, which often have the same file names as their images."""
    return bool(re.search("annot|mask|trimap|segmentation", name, re.IGNORECASE))


def image_stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def kind_of(name: str) -> str:
    """What a file is, as a noun for messages: "image", "DICOM image", "archive", "LMDB file" or ".xml file"."""
    name = name.lower()
    suffix = os.path.splitext(name)[1]  # noqa: PTH122  (pathlib is slow for a million names)
    if suffix in READ_SUFFIXES:
        return "image"
    if suffix in UNSUPPORTED_IMAGES:
        return f"{UNSUPPORTED_IMAGES[suffix]} image"
    if name.endswith(ARCHIVE_SUFFIXES):
        return "archive"
    if form := _OTHER_FORM.fullmatch(name):
        return f"{form.lastgroup} file"
    return f"{suffix} file" if re.fullmatch(r"\.[a-z0-9]{1,8}", suffix) else "other file"


def describe_kinds(kinds: Counter[str]) -> str:
    """The commonest kinds of file, for a message: "12 .xml files, 1 archive"."""
    return ", ".join(counted(count, kind) for kind, count in kinds.most_common(5))


def as_file_name(text: str) -> str:
    """Converts text from a table or archive to a file name, taking names on disk to be UTF-8 in any locale."""
    return text if text.isascii() else os.fsdecode(text.encode(errors="surrogateescape"))


def as_text(file_name: str) -> str:
    """The inverse of `as_file_name`."""
    return os.fsencode(file_name).decode(errors="surrogateescape")


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
