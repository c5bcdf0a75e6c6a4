"""Downloads the data sets that need no account."""

import hashlib
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError, suggestion
from kilonet.host.progress import progress
from kilonet.host.storage_faults import is_full_disk, naming_full_disk
from kilonet_workers.data.cache import exclusive

_CHUNK_BYTES = 1 << 18
_MAX_BYTES = 4 << 30
_TIMEOUT_S = 60
_FAST_AI = "https://s3.amazonaws.com/fast-ai-imageclas"


class Download(NamedTuple):
    file: str
    md5: str


# The checksums are those that torchvision lists.
DOWNLOADS = {
    "imagenette": Download("imagenette2.tgz", "fe2fc210e6bb7c5664d602c3cd71e612"),
    "imagenette-320": Download("imagenette2-320.tgz", "3df6f0d01a2c9592104656642f5e78a3"),
    "imagenette-160": Download("imagenette2-160.tgz", "e793b78cc4c9e9a4ccc0c1155377a412"),
}
IMAGENET = "imagenet"
IMAGENET_ADVICE = """\
ImageNet needs an account and agreement to its terms, so kilonet cannot download it. Get it from one of these, put it
in one folder without unpacking it, and give that folder as --data:

  https://image-net.org/download.php
      ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and ILSVRC2012_devkit_t12.tar.gz
  https://www.kaggle.com/c/imagenet-object-localization-challenge/data
      one zip file
  https://huggingface.co/datasets/timm/imagenet-1k-wds
      WebDataset shards
  https://huggingface.co/datasets/ILSVRC/imagenet-1k
      Parquet, which is converted once into a cache of the same size"""


def fetch(name: str, folder: Path, mirror: str | None = None) -> Path:
    """Downloads a data set into `folder`, resuming any earlier attempt, and returns the file's path.

    The file gets its final name only once its checksum is right.
    """
    if not (wanted := DOWNLOADS.get(name.lower().replace("imagenette2", "imagenette"))):
        raise InputError(f"'{name}' is not a data set that kilonet knows; {suggestion(name, [*DOWNLOADS, IMAGENET])}")
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise InputError(f"--mirror {mirror}: should begin with http:// or https://")
    url, path = f"{(mirror or _FAST_AI).rstrip('/')}/{wanted.file}", folder / wanted.file
    unfinished = folder / f".{wanted.file}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    # Not flock: a second node could append to the file after its checksum has been verified.
    with exclusive(unfinished):
        if path.exists():
            if (found := _md5(path)) != wanted.md5:
                raise InputError(f"{path}: already exists with checksum {found}, not {wanted.md5}; remove it")
            return path
        _download(url, unfinished)
        if (found := _md5(unfinished)) != wanted.md5:
            unfinished.unlink()
            raise InputError(f"{url}: has checksum {found}, not {wanted.md5}, so it was not kept")
        return unfinished.replace(path)


def _download(url: str, path: Path) -> None:
    # Imported here, because every command imports this module, and these load OpenSSL.
    import http.client
    import urllib.request
    from urllib.error import HTTPError

    with naming_full_disk(path), path.open("ab") as file:
        request = urllib.request.Request(url, headers={"Range": f"bytes={file.tell()}-"} if file.tell() else {})
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                if response.status != HTTPStatus.PARTIAL_CONTENT:
                    file.seek(file.truncate(0))
                with progress(f"downloading {url}", response.length) as advance:
                    while chunk := response.read(_CHUNK_BYTES):
                        advance(file.write(chunk))
                        if file.tell() + (response.length or 0) > _MAX_BYTES:
                            file.truncate(0)
                            raise InputError(f"{url}: is larger than {_MAX_BYTES:,} bytes, so it is not the data set")
                if response.length:
                    raise ConnectionError("the connection ended early")
        except HTTPError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # which means that all of it is here
                raise ConnectionError(f"{url}: {error}") from None
        except (OSError, http.client.HTTPException) as error:
            if is_full_disk(error):
                raise
            raise ConnectionError(f"{url}: {error}. Run the command again to resume") from None


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
