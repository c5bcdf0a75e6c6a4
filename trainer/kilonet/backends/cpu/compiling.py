"""Compiles the CPU backend's loops with numba. All use of numba's private API is in this file.

numba's own cache will not do. Its key misses a change to another file or to a global constant. Its data files are
numbered through an index that has no lock, so two first starts can swap two versions of a loop. And it loads the whole
compiler before it reads a file, which is a fifth of a start. numba has no public way to give a function another cache.
"""

import pickle
import struct
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import intrinsic

from kilonet.backends.base import Call
from kilonet.backends.cpu import loop_cache
from kilonet.backends.cpu.machine_code import load_function, new_function
from kilonet.backends.cpu.native_calls import native_call
from kilonet.backends.cpu.simd import integer
from kilonet.graph.tensor import HostArray

Loop = TypeVar("Loop", bound=Callable[..., Any])

# numba's settings that change the code it emits, beside the processor's name and features.
_CODE_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")
# How `struct` puts a value of each of LLVM's types at the start of a word. All others are 64-bit integers or pointers.
_WORD_FORMATS = {"float": "f4x", "double": "d", "i8": "b7x"}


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


def loop_call(loop: Callable[..., None], *arguments: object) -> Call:
    """Binds the arguments to a compiled loop that returns nothing, as `partial` would, but as a native call."""
    return _native_call(loop, arguments, 0, lambda array: "C" if array.flags.c_contiguous else "A")


def strided_call(loop: Callable[..., None], *arguments: object, constants: int = 0) -> Call:
    """Like `loop_call`, with the version of the loop that takes arrays of any strides.

    That saves compiling a version for each mix of contiguous and strided arrays. The first `constants` arguments are
    integers that are compiled in.
    """
    return _native_call(loop, arguments, constants, lambda array: "A")


@intrinsic
def contiguous(_: Any, array: Any) -> Any:
    """In a compiled loop, asserts without a check that an array is contiguous. Only then do loops over it vectorise."""
    return array.copy(layout="C")(array), lambda context, builder, signature, arguments: arguments[0]


def _native_call(loop: Any, arguments: tuple[Any, ...], constants: int, layout: Callable[[HostArray], str]) -> Call:
    """Flattens the arguments as numba's calling convention does."""
    kinds, values, arrays = list[Any](), list[Any](), list[HostArray]()
    for given in arguments:
        if isinstance(given, np.ndarray):
            kinds.append((given.dtype, given.ndim, layout(given)))
            values += 0, 0, given.size, given.itemsize, given.ctypes.data, *given.shape, *given.strides
            arrays.append(given)
        else:
            kinds.append(type(given))
            values += given if isinstance(given, tuple) else [0 if given is None else given]
    entry_point, packing = _entry_point(loop, arguments[:constants], tuple(kinds[constants:]))
    return native_call(entry_point.caller, packing.pack(entry_point.loop, *values), arrays)


class _EntryPoint(NamedTuple):
    """Two addresses. The caller reads the loop's address and then its arguments from a table of words, and calls it."""

    caller: int
    loop: int


@cache
def _entry_point(loop: Any, constants: tuple[int, ...], kinds: tuple[Any, ...]) -> tuple[_EntryPoint, struct.Struct]:
    """Compiles a version of the loop, and returns it with the format of its table."""
    signature = (*map(numba.types.literal, constants), *map(_numba_type, kinds))
    loop.compile(signature)
    result = loop.overloads[signature]
    callee = result.target_context.call_conv.get_function_type(result.signature.return_type, signature)
    (returned, raised), types = callee.args[:2], callee.args[2:]
    caller = new_function("caller")
    builder = ir.IRBuilder(caller.append_basic_block())
    address, *values = (
        builder.load(builder.bitcast(builder.gep(caller.args[0], [integer(index)]), kind.as_pointer()))
        for index, kind in enumerate((callee.as_pointer(), *types))
    )
    builder.call(address, [builder.alloca(returned.pointee), builder.alloca(raised.pointee), *values])
    builder.ret_void()
    packing = struct.Struct("=q" + "".join(_WORD_FORMATS.get(str(kind), "q") for kind in types))
    return _EntryPoint(
        load_function(caller), result.library.get_pointer_to_function(result.fndesc.mangled_name)
    ), packing


def _numba_type(kind: Any) -> Any:
    """`kind` is an array's (dtype, ndim, layout), or the class of None, of a scalar or of a named tuple of integers."""
    if isinstance(kind, tuple):
        dtype, ndim, layout = kind
        return numba.types.Array(numba.from_dtype(dtype), ndim, layout)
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
