"""Turns a function in LLVM's IR into machine code in this process, through the loop cache.

This is for generated code, which is vectorised already. It skips numba and LLVM's optimiser, which would take many
times as long as the rest.
"""

from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding, ir

from kilonet.backends.cpu import loop_cache
from kilonet.backends.cpu.simd import CPU_FEATURES, CPU_NAME, Value, integer

WORD = ir.IntType(64)
_OPTIMIZATION_LEVEL = 2


def new_function(name: str, *others: ir.Type) -> ir.Function:
    """An empty function that returns nothing. Its first argument points to a table of words."""
    return ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [WORD.as_pointer(), *others]), name)


def read_words(builder: ir.IRBuilder, table: Value, count: int) -> list[Value]:
    return [builder.load(builder.gep(table, [integer(index)])) for index in range(count)]


def load_function(function: ir.Function) -> int:
    """Compiles a function, or loads it from the cache, and returns its address."""
    source = str(function.module)
    versions = llvmlite.__version__, binding.llvm_version_info
    key = loop_cache.fingerprint([source, binding.get_process_triple(), CPU_NAME, CPU_FEATURES, versions])
    return _loaded(source, function.name, f"{function.name}_{key[:32]}")


@cache
def _loaded(source: str, name: str, symbol: str) -> int:
    code = loop_cache.read(f"{symbol}.o")
    if code is None:
        code = _compile(source, name, symbol)
        loop_cache.write(f"{symbol}.o", code)
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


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
