"""Turns a function in LLVM's IR into machine code that Python can call, through the loop cache.

This is for generated code, which is vectorised already. It skips numba and LLVM's optimiser, which would take many
times as long as the rest.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding, ir

from kilonet.backends.cpu import loop_cache
from kilonet.backends.cpu.simd import CPU_FEATURES, CPU_NAME, Value, integer
from kilonet.graph.tensor import HostArray

_OPTIMIZATION_LEVEL = 2


def new_function(name: str, *tables: ir.Type) -> ir.Function:
    """An empty function whose arguments point to tables of those types."""
    return ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [table.as_pointer() for table in tables]), name)


def read_table(builder: ir.IRBuilder, table: Value, length: int) -> list[Value]:
    return [builder.load(builder.gep(table, [integer(index)])) for index in range(length)]


def table_of(arrays: Sequence[HostArray]) -> ctypes.Array[Any]:
    """A table of the arrays' addresses, which keeps their memory alive."""
    addresses = (ctypes.c_int64 * len(arrays))(*(array.ctypes.data for array in arrays))
    vars(addresses)["owners"] = arrays
    return addresses


def callable_from(function: ir.Function) -> Callable[..., None]:
    """Compiles a function of pointers that returns nothing, or loads it from the cache. Calls release the GIL."""
    source = str(function.module)
    versions = llvmlite.__version__, binding.llvm_version_info
    key = loop_cache.fingerprint([source, binding.get_process_triple(), CPU_NAME, CPU_FEATURES, versions])
    return _loaded(source, function.name, f"{function.name}_{key[:32]}", len(function.args))


@cache
def _loaded(source: str, name: str, symbol: str, arguments: int) -> Callable[..., None]:
    code = loop_cache.read(f"{symbol}.o")
    if code is None:
        code = _compile(source, name, symbol)
        loop_cache.write(f"{symbol}.o", code)
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(engine.get_function_address(symbol))


def _compile(source: str, name: str, symbol: str) -> bytes:
    module, machine = binding.parse_assembly(source), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.get_function(name).name = symbol
    module.verify()
    return bytes(machine.emit_object(module))


@cache
def _engine() -> Any:
    """The linker. It owns the code that it has loaded, so it lives as long as the process."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, _OPTIMIZATION_LEVEL, codemodel="jitdefault", jit=True)
