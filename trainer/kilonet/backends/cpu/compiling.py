"""How loops are compiled and cached."""

import hashlib
import importlib
import pickle
import secrets
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from kilonet.backends.base import Call
from kilonet.host.cache import cache_folder, local_code_folder

Loop = TypeVar("Loop", bound=Callable[..., Any])

_HERE = Path(__file__).parent
_BLAS = "scipy.linalg.cython_blas"

# numba imports all of SciPy's linear algebra to learn whether it is there. That is an eighth of a start, and no loop
# uses it. A None in sys.modules makes the import fail.
if _BLAS not in sys.modules:
    sys.modules[_BLAS] = None  # type: ignore[assignment]
    importlib.import_module("numba.np.arraymath")
    del sys.modules[_BLAS]


class _LoopFiles:
    """Each version of a loop is one file, which is named by its key and has a checksum.

    numba's own files are numbered through an index without a lock, so two first starts can swap two versions.
    """

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = Path(folder), stem

    def load(self, key: object) -> object:
        with suppress(OSError):
            content = self._path(key).read_bytes()
            if content[:4] == self._checksum(key, content[4:]):
                return pickle.loads(content[4:])
        return None

    def save(self, key: object, compiled: object) -> None:
        path, content = self._path(key), dumps(compiled)
        unfinished = path.with_suffix(f".{secrets.token_hex(6)}.partial")
        with suppress(OSError):  # on a full disk, it is only compiled again
            try:
                unfinished.write_bytes(self._checksum(key, content) + content)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()
        return self._folder / f"{self._stem}.{digest[:24]}.nbc"

    def _checksum(self, key: object, content: bytes) -> bytes:
        return zlib.crc32(content, zlib.crc32(self._path(key).name.encode())).to_bytes(4, "little")


class _LoopCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, loop: Callable[..., Any]) -> None:
        super().__init__(loop)
        self._cache_file = _LoopFiles(self._cache_path, self._impl.filename_base)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba's own first loads all that it would need to compile, which is a fifth of a start."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


@cache
def _cache_folder() -> str:
    """numba notices a change only to a loop's own file, so each state of this package gets a folder."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_HERE.glob("[a-z]*.py")))).hexdigest()
    name = f"loops-{digest[:12]}"
    for parent in (numba.config.CACHE_DIR or _HERE / "__pycache__", cache_folder() / "kernels"):
        with suppress(OSError):  # read-only, as in a container's image
            Path(parent, name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=Path(parent, name)).close()
            return str(Path(parent, name))
    return str(local_code_folder() / name)


def compiled(loop: Loop, **options: bool) -> Loop:
    """A loop allocates nothing, so it can do without numba's counting of references to every slice."""
    folder, users_folder = _cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder
    try:
        dispatcher = numba.njit(nogil=True, error_model="numpy", _nrt=False, **options)(loop)
        dispatcher._cache = _LoopCache(loop)
        return cast(Loop, dispatcher)
    finally:
        numba.config.CACHE_DIR = users_folder


def inlined(loop: Loop) -> Loop:
    """For one that other loops call to do very little."""
    return compiled(loop, forceinline=True)


def on_views(loop: Callable[..., None], *arguments: object, constants: int = 0) -> Call:
    """A call of the one version of a compiled loop that takes arrays of any strides.

    The first `constants` arguments are integers that are compiled in.
    """
    kinds: tuple[Any, ...] = tuple(
        (given.dtype, given.ndim) if isinstance(given, np.ndarray) else type(given) for given in arguments[constants:]
    )
    return partial(_entry_point(loop, arguments[:constants], kinds), *arguments)


@cache
def _entry_point(loop: Any, constants: tuple[int, ...], kinds: tuple[Any, ...]) -> Any:
    def type_of(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return numba.types.Array(numba.from_dtype(kind[0]), kind[1], "A")
        return numba.typeof(kind(*[0] * len(getattr(kind, "_fields", ()))))

    return loop.compile((*map(numba.types.literal, constants), *map(type_of, kinds)))
