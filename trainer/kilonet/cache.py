"""Where kilonet keeps what it can make again."""

import os
from pathlib import Path

CACHE_VARIABLE = "KILONET_CACHE"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kilonet"
    return Path(os.environ.get(CACHE_VARIABLE) or default).absolute()
