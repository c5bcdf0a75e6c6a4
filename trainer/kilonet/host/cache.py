"""The folders where kilonet keeps what it can rebuild, such as compiled code and data indexes."""

import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from kilonet.errors import InputError

CACHE_VARIABLE = "KILONET_CACHE"


def cache_folder() -> Path:
    """$KILONET_CACHE, or else `kilonet` in $XDG_CACHE_HOME or in ~/.cache. It may not exist yet."""
    if folder := os.environ.get(CACHE_VARIABLE):
        return Path(folder).absolute()
    if home := os.environ.get("XDG_CACHE_HOME"):  # platformdirs would ignore a relative one
        return Path(home, "kilonet").absolute()
    return platformdirs.user_cache_path("kilonet")


def local_code_folder() -> Path:
    """Creates a private folder for compiled code on the local disk.

    Code is loaded from it, so it is refused if anybody else can write to it.
    """
    folder = Path(tempfile.gettempdir(), f"kilonet-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise InputError(f"{folder}: is not a folder of yours alone; remove it, or set TMPDIR to another place")
    return folder
