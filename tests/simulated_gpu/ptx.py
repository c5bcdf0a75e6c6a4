"""Decodes the PTX that NVRTC makes into instructions for the interpreter. Whatever it does not know is an error."""

import re
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.simulated_gpu.errors import SimulationError
from tests.simulated_gpu.native import interpreter

# As in warp.h, interpreter.cpp and memory.h.
Flow = IntEnum("Flow", "NEXT BRANCH EXIT COLLECTIVE BARRIER", start=0)
ROUNDINGS = ("rn", "rz", "rm", "rp")
MAX_OPERANDS = 15
INSTRUCTION = np.dtype(
    [
        ("operation", np.uint64),
        ("offset", np.int64),
        *((name, np.int32) for name in ("flow", "guard", "guard_is_negated", "flushes", "rounding")),
        ("operands", np.int32, MAX_OPERANDS),
    ]
)
SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x")
SHARED_BASE = 1024

_CONTROL = {"bra": Flow.BRANCH, "bra.uni": Flow.BRANCH, "ret": Flow.EXIT, "bar.sync": Flow.BARRIER}
_COLLECTIVES = ("mma", "wgmma", "ldmatrix", "shfl")
# These change nothing where there is no cache and all arithmetic is the host's.
_HINTS = {"volatile", "nc", "approx", "full"}

_ENTRY = re.compile(r"^\.visible \.entry (\w+)\((.*?)\)(.*?)^\{(.*?)^\}", re.MULTILINE | re.DOTALL)
_PARAMETER = re.compile(r"\.param (?:\.align (\d+) )?\.[a-z](\d+) (?:\.ptr )?(?:\.align \d+ )?(\w+)(?:\[(\d+)\])?")
_STATEMENT = re.compile(r"(?:@(!?)(%\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"([^\s,{}|\[\]+]+)(?:\+(-?\d+))?")


class Opcode(NamedTuple):
    operation: int
    flow: Flow
    flushes: bool = False
    rounding: int = 0


class Parameter(NamedTuple):
    name: str
    offset: int
    nbytes: int


class Entry(NamedTuple):
    """A kernel, with its body still as text."""

    name: str
    parameters: list[Parameter]
    max_threads: int
    body: str
    symbols: dict[str, int]  # each one's address in its own state space


class Code(NamedTuple):
    instructions: np.ndarray
    constants: np.ndarray
    register_count: int
    statements: list[str]  # one for each instruction


def entries_in(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    shared = dict.fromkeys(re.findall(r"\.extern \.shared .* (\w+)\[\];", ptx), SHARED_BASE)
    entries = {}
    for name, signature, directives, body in _ENTRY.findall(ptx):
        parameters = list(_laid_out(signature))
        symbols = shared | {parameter.name: parameter.offset for parameter in parameters}
        bounds = re.search(r"\.maxntid (\d+)", directives)
        entries[name] = Entry(name, parameters, int(bounds[1]) if bounds else 1024, body, symbols)
    return entries


def _laid_out(signature):
    end = 0
    for alignment, bits, name, count in _PARAMETER.findall(signature):
        size = int(bits) // 8
        offset = end + -end % int(alignment or size)
        end = offset + size * int(count or 1)
        yield Parameter(name, offset, end - offset)


@cache
def decode_opcode(text):
    """The interpreter's name for an operation leaves out hints, .ftz and the rounding, and has .u32 for .b32."""
    if text in _CONTROL:
        return Opcode(0, _CONTROL[text])
    if text == "cvta.to.global.u64":  # generic addresses of global memory are the same numbers
        return decode_opcode("mov.u64")
    words, rounding = [], 0
    for word in text.split("."):
        if word.removesuffix("i") in ROUNDINGS:
            rounding = ROUNDINGS.index(word[:2])
            words += ["integral"] if word.endswith("i") else []
        elif word == "pred" or (word == "f32" and words[0] in ("ld", "st")):
            words.append("u32")
        elif word == "f64" and words[0] in ("ld", "st"):
            words.append("u64")
        elif word != "ftz" and word not in _HINTS:
            words.append(re.sub(r"^b(\d+)$", r"u\1", word))
    operation = interpreter().find_operation(".".join(words).encode())
    if not operation or (rounding and "bf16x2" in words):
        raise SimulationError(f"the simulated GPU does not know the opcode {text}")
    return Opcode(operation, Flow.COLLECTIVE if words[0] in _COLLECTIVES else Flow.NEXT, ".ftz" in text, rounding)


def decode(entry):
    statements, labels = _split(entry.body)
    words = dict.fromkeys(word for *_, operands in statements for word, _ in operands if word not in labels)
    constants = {word: _value_of(word, entry) for word in words if not re.fullmatch(r"%[a-z]+\d+", word)}
    constants = {word: value for word, value in constants.items() if value is not None}
    guards = [guard for _, _, guard, _, _ in statements if guard]
    registers = {
        word: index for index, word in enumerate(dict.fromkeys([*SPECIAL_REGISTERS, *constants, *words, *guards]))
    }
    instructions = []
    for text, negation, guard, name, operands in statements:
        opcode = decode_opcode(name)
        if opcode.flow is Flow.BRANCH:
            offset, indices = labels[operands[0][0]], []
        else:
            offset, indices = _offset_of(text, operands), [registers[word] for word, _ in operands]
        _check_form(text, name, guard, opcode, len(indices))
        predicate = registers[guard] if guard else -1, bool(negation)
        padded = indices + [0] * (MAX_OPERANDS - len(indices))
        instructions.append(
            (opcode.operation, offset, opcode.flow, *predicate, opcode.flushes, opcode.rounding, padded)
        )
    values = np.array(list(constants.values()), np.uint64)
    return Code(np.array(instructions, INSTRUCTION), values, len(registers), [text for text, *_ in statements])


def _split(body):
    """Parses a kernel's body into its statements, and a map from each label to its statement's index.

    A statement is its text, its guard's "!" and register, its opcode and its operands.
    """
    statements, labels = [], {}
    for text in map(str.strip, re.sub(r"(\$\w+:)", r"\1;", body).split(";")):
        if text.endswith(":"):
            labels[text[:-1]] = len(statements)
        elif text and not text.startswith((".reg", ".pragma")):
            negation, guard, name, rest = _STATEMENT.match(text).groups()
            for own_name, operands in _simplified(name, _OPERAND.findall(rest)):
                statements.append((text, negation, guard, own_name, operands))
    return statements, labels


def _simplified(name, operands):
    """Brings a statement to the one form of it that the interpreter has."""
    if name == "mov.pred" and operands[1][0] == "1":
        operands[1] = "-1", ""
    if name == "mov.b64" and [word[:3] == "%rd" for word, _ in operands] == [True, False, False]:
        name = "pack.b64"
    if name.startswith("shfl") and len(operands) == 5:
        operands.insert(1, ("%unused0", ""))
    if name.startswith("cp.async.cg") and len(operands) == 3:
        operands.append(operands[2])
    if re.fullmatch(r"wgmma.mma_async.sync.aligned.m64n\d+k16.f32.bf16.bf16", name):
        yield from _wgmma_by_columns(operands)
        return
    yield name, operands
    # A load may fill a 64-bit register from a narrower value.
    if name.startswith("ld.") and not name.endswith("64"):
        widening = "cvt.s64.s32" if name.rpartition(".")[2].startswith("s") else "cvt.u64.u32"
        yield from ((widening, [target, target]) for target in operands[:-1] if target[0].startswith("%rd"))


def _wgmma_by_columns(operands):
    """An instruction has room for few operands, so a wgmma becomes one for each 8 columns, which it names last."""
    sums, descriptors, scales, transposes = operands[:-7], operands[-7:-5], operands[-5:-2], operands[-2:]
    if any(word != "1" for word, _ in scales):
        raise SimulationError("the simulated GPU does not know a wgmma that scales its operands")
    for first in range(0, len(sums), 4):
        yield "wgmma.8.columns", [*sums[first : first + 4], *descriptors, *transposes, (str(2 * first), "")]


def _value_of(word, entry):
    """Returns the bits of an immediate or of a symbol's address, or None for a special register."""
    if word in SPECIAL_REGISTERS:
        return None
    if word in entry.symbols:
        return entry.symbols[word]
    if re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", word):
        return int(word[2:], 16)
    if re.fullmatch(r"-?(\d+|0x[0-9A-Fa-f]+)U?", word):
        return int(word.rstrip("U"), 0) % 2**64
    raise SimulationError(f"{entry.name}: the simulated GPU does not know the operand {word}")


def _offset_of(text, operands):
    offsets = [(index, int(offset)) for index, (_, offset) in enumerate(operands) if offset]
    if text.startswith("cp.") and any(index for index, _ in offsets):
        raise SimulationError(f"the simulated GPU does not know an offset on a copy's source: {text}")
    return offsets[0][1] if offsets else 0


def _check_form(text, name, guard, opcode, operand_count):
    is_guarded_wait = guard and opcode.flow in (Flow.COLLECTIVE, Flow.BARRIER)
    packs_registers = name.startswith("mov") and operand_count != 2
    has_second_result = name.startswith("setp") and operand_count != 3
    if is_guarded_wait or packs_registers or has_second_result:
        raise SimulationError(f"the simulated GPU does not know this form of {name}: {text}")
