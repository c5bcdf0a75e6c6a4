"""Compiles the CPU backend's loops with numba. All use of numba's private API is in this file.

numba's own cache will not do. Its key misses a change to another file or to a global constant. Its data files are
numbered through an index that has no lock, so two first starts can swap two versions of a loop. And it loads the whole
compiler before it reads a file, which is a fifth of a start. numba has no public way to give a function another cache.
"""

import pickle
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu import loop_cache

Loop = TypeVar("Loop", bound=Callable[..., Any])

# numba's settings that change the code it emits, beside the processor's name and features.
_CODE_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")


def compiled(loop: Loop, **options: bool) -> Loop:
    """Compiles a function at its first call with each signature, or loads it from the cache. Calls release the GIL.

    The function must allocate nothing, as it runs without numba's reference counts, which every slice would pay for.
    A cached loop imports the numba module behind each NumPy function that it calls. Avoid reductions such as `sum`:
    their module imports SciPy's linear algebra, which is an eighth of a start.
    """
    options = {"nogil": True, "_nrt": False, **options}
    dispatcher = numba.njit(error_model="numpy", **options)(loop)
    dispatcher._cache = _DispatcherCache(loop, options)
    return cast(Loop, dispatcher)


def inlined(loop: Loop) -> Loop:
    """Like `compiled`, for a small helper that is always inlined into the loops that call it."""
    return compiled(loop, forceinline=True)


def strided_call(loop: Callable[..., None], *arguments: object, constants: int = 0) -> Call:
    """Binds the arguments to the version of a compiled loop that takes arrays of any strides.

    A plain call would compile another version for each mix of contiguous and strided arrays. The first `constants`
    arguments are integers that are compiled in.
    """
    kinds: tuple[Any, ...] = tuple(
        (given.dtype, given.ndim) if isinstance(given, np.ndarray) else type(given) for given in arguments[constants:]
    )
    return partial(_entry_point(loop, arguments[:constants], kinds), *arguments)


@intrinsic
def contiguous(_: Any, array: Any) -> Any:
    """In a compiled loop, asserts without a check that an array is contiguous. Only then do loops over it vectorise."""
    return array.copy(layout="C")(array), lambda context, builder, signature, arguments: arguments[0]


@cache
def _entry_point(loop: Any, constants: tuple[int, ...], kinds: tuple[Any, ...]) -> Any:
    return loop.compile((*map(numba.types.literal, constants), *map(_numba_type, kinds)))


def _numba_type(kind: Any) -> Any:
    """`kind` is an array's (dtype, ndim), a scalar's class, or the class of a named tuple of integers."""
    if isinstance(kind, tuple):
        dtype, ndim = kind
        return numba.types.Array(numba.from_dtype(dtype), ndim, "A")
    zeros = [0 for _ in getattr(kind, "_fields", ())]
    return numba.typeof(kind(*zeros))


class _DispatcherCache:
    """Stands in for the cache of a numba dispatcher, which calls `load_overload`, and `save_overload` after a miss."""

    def __init__(self, loop: Callable[..., Any], options: dict[str, bool]) -> None:
        self._loop, self._options = loop, options

    @property
    def cache_path(self) -> str:
        return str(loop_cache.folder())

    def load_overload(self, signature: tuple[Any, ...], context: Any) -> Any:
        rtsys.initialize(context)
        content = loop_cache.read(self._file_name(signature, context))
        if content is not None:
            return CompileResult._rebuild(context, *pickle.loads(content))
        # numba names a function's symbol by its qualified name and a count that each process starts anew. Two closures
        # of one function, compiled by two processes, would get one name, and a caller of both would link just one.
        self._loop.__qualname__ = f"{self._loop.__name__}_{self._fingerprint[:16]}"
        return None

    def save_overload(self, signature: tuple[Any, ...], result: Any) -> None:
        if not result.library.has_dynamic_globals:  # such code holds addresses of this process
            loop_cache.write(self._file_name(signature, result.target_context), dumps(result._reduce()))

    @cached_property
    def _fingerprint(self) -> str:
        """Taken at the first call, when the globals that the loop names all exist."""
        settings = [repr(getattr(numba.config, name)) for name in _CODE_SETTINGS]
        versions = numba.__version__, llvmlite.__version__, np.__version__
        return loop_cache.fingerprint([self._loop, self._options, settings, versions])

    def _file_name(self, signature: tuple[Any, ...], context: Any) -> str:
        processor = context.codegen().magic_tuple()  # the target triple, and the processor's name and features
        key = loop_cache.fingerprint([self._fingerprint, processor, list(map(_describe_type, signature))])
        return f"{self._loop.__name__}.{key[:32]}.nbc"


def _describe_type(numba_type: Any) -> object:
    """A type's name, which holds a literal's value but not the order of a named tuple's fields."""
    if isinstance(numba_type, numba.types.BaseTuple):
        return str(numba_type), getattr(numba_type, "fields", ()), list(map(_describe_type, numba_type))
    return str(numba_type)
