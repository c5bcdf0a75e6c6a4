"""Calls of machine code that can be joined, so that a thread runs a whole list of them without returning to Python.

A cache-sized call takes about 10 microseconds. If each ended by taking the GIL, threads would often find it held, and
sleep for longer than that.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from llvmlite import ir

from kilonet.backends.base import Call
from kilonet.backends.cpu.machine_code import WORD, load_function, new_function, read_words
from kilonet.backends.cpu.simd import integer
from kilonet.graph.tensor import HostArray


@dataclass(frozen=True, slots=True)
class NativeCall:
    """For each function to call, `table` has its address, the length of its arguments in bytes, and those."""

    table: bytes
    owners: tuple[object, ...]  # of the memory that the arguments point to

    def __call__(self) -> None:
        _runner()(self.table, len(self.table))


def native_call(function: int, arguments: bytes, arrays: Iterable[HostArray]) -> NativeCall:
    """A call of the function at that address, with a pointer to `arguments`, which are 64-bit words."""
    owners = tuple(array if array.base is None else array.base for array in arrays)
    return NativeCall(words(function, len(arguments)) + arguments, owners)


def words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def joined(calls: Iterable[Call]) -> Iterator[Call]:
    """The same work, with each run of native calls as one."""
    for is_native, run in groupby(calls, lambda call: isinstance(call, NativeCall)):
        if is_native:
            parts = [call for call in run if isinstance(call, NativeCall)]
            owners = {id(owner): owner for call in parts for owner in call.owners}
            yield NativeCall(b"".join(call.table for call in parts), tuple(owners.values()))
        else:
            yield from run


@cache
def _runner() -> Callable[[bytes, int], None]:
    """The loop over a table. It releases the GIL."""
    callee = new_function("callee").function_type.as_pointer()
    function = new_function("run", WORD)
    (table, length), (entry, loop, end) = function.args, (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    builder.branch(loop)
    builder.position_at_end(loop)
    done = builder.phi(WORD)
    header = builder.gep(table, [builder.lshr(done, integer(3))])
    address, size = read_words(builder, header, 2)
    builder.call(builder.inttoptr(address, callee), [builder.gep(header, [integer(2)])])
    following = builder.add(builder.add(done, size), integer(16))
    done.add_incoming(integer(0), entry)
    done.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", following, length), loop, end)
    ir.IRBuilder(end).ret_void()
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(load_function(function))
