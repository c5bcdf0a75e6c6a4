"""The cache of compiled loops."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.compiler import CompileResult

from kilonet.backends.cpu import loop_cache
from kilonet.backends.cpu.compiling import compiled
from tests.support.commands import REPOSITORY

PLACES = ["NUMBA_CACHE_DIR", "KILONET_CACHE", "TMPDIR"]
COUNT_HITS = """
import numpy as np
from kilonet.backends.cpu.accumulation import _add_to_first
_add_to_first(np.ones((2, 1, 1)), 0, 1)
print(sum(_add_to_first.stats.cache_hits.values()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("unwritable", range(len(PLACES)))
def test_a_second_start_finds_its_loops_in_the_first_place_that_can_be_written(tmp_path, unwritable):
    # Permissions do not stop root, but a file in a folder's place does.
    for name in PLACES[:unwritable]:
        (tmp_path / name).touch()
    for name in PLACES[unwritable:]:
        (tmp_path / name).mkdir()
    environment = os.environ | {name: str(tmp_path / name) for name in PLACES}

    hits = [int(subprocess.check_output([sys.executable, "-c", COUNT_HITS], env=environment)) for _ in range(2)]

    assert hits == [0, 1]
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("loops-*/**/*.nbc")} == {PLACES[unwritable]}


@pytest.mark.slow
def test_a_cached_loop_that_is_anothers_or_is_cut_short_is_compiled_again(tmp_path):
    program = COUNT_HITS.replace("print(", "_add_to_first(np.ones((2, 1, 1), np.float32), 0, 1)\nprint(")

    def hits():
        return int(
            subprocess.check_output([sys.executable, "-c", program], env=os.environ | {PLACES[0]: str(tmp_path)})
        )

    assert [hits(), hits()] == [0, 2]
    one, other = tmp_path.rglob("*_add_to_first*.nbc")
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content[:100])
    assert [hits(), hits()] == [0, 2]


def run(program, folder, *arguments, **environment):
    """Runs a program from a file in `folder`, which also holds its cache, and returns the words that it prints."""
    (folder / "program.py").write_text(program)
    environment = os.environ | {PLACES[0]: str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"} | environment
    os.utime(folder / "program.py", (0, 0))  # the key must not rest on the file's time
    command = [sys.executable, folder / "program.py", *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True).split()


OTHER_MODULE = """
from enum import IntEnum
from kilonet.backends.cpu.compiling import inlined

IMPORTED, ATTRIBUTE = {imported}, {attribute}

class Kind(IntEnum):
    MEMBER = {member}

@inlined
def helper():
    return {helper}
"""
USES_OTHER_MODULE = """
import other
from other import IMPORTED, Kind, helper
from kilonet.backends.cpu.compiling import compiled

@compiled
def loop():
    return IMPORTED, other.ATTRIBUTE, Kind.MEMBER.value, helper()

print(*loop(), sum(loop.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_loop_is_compiled_again_when_what_it_takes_from_another_module_changes(tmp_path):
    values = {"imported": 1, "attribute": 1, "member": 1, "helper": 1}
    for changed in (None, *values):
        if changed:
            values[changed] = 2
        (tmp_path / "other.py").write_text(OTHER_MODULE.format(**values))
        assert run(USES_OTHER_MODULE, tmp_path) == [*map(str, values.values()), "0"], changed
    assert run(USES_OTHER_MODULE, tmp_path) == ["2", "2", "2", "2", "1"]


CLOSURES = """
import sys
from kilonet.backends.cpu.compiling import compiled

def scaler(factor):
    def scale(x):
        return factor * x
    return compiled(scale)

first, second = scaler(2), scaler(3)

@compiled
def both(x):
    return first(x), second(x)

print(globals()[sys.argv[1]](1), sum(first.stats.cache_hits.values()) + sum(second.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_closures_that_separate_starts_compiled_keep_their_own_constants(tmp_path):
    assert [run(CLOSURES, tmp_path, name) for name in ("first", "second")] == [["2", "0"], ["3", "0"]]
    assert run(CLOSURES, tmp_path, "both") == ["(2,", "3)", "2"]


RACER = """
import pathlib, sys, time
from numba.core import event
from kilonet.backends.cpu.compiling import compiled

FACTOR, RACERS = int(sys.argv[1]), int(sys.argv[2])

@compiled
def scale(x):
    return FACTOR * x

class Barrier(event.Listener):
    '''Holds each racer between compiling and saving, until all have missed the cache and compiled.'''
    def on_start(self, _): pass
    def on_end(self, _):
        folder, deadline = pathlib.Path(__file__).parent, time.monotonic() + 100
        (folder / f"{FACTOR}.compiled").touch()
        while len(list(folder.glob("*.compiled"))) < RACERS:
            assert time.monotonic() < deadline
            time.sleep(0.001)

event.register("numba:compile", Barrier())
print(scale(1), sum(scale.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_two_first_starts_that_race_each_leave_the_code_for_their_own_constants(tmp_path):
    (tmp_path / "racer.py").write_text(RACER)
    environment = os.environ | {PLACES[0]: str(tmp_path / "cache")}

    def start(factor):
        command = [sys.executable, tmp_path / "racer.py", str(factor), "2"]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    for hits in "01":
        racers = [start(2), start(3)]
        assert [racer.communicate()[0].split() for racer in racers] == [["2", hits], ["3", hits]]
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_a_loop_is_compiled_again_for_another_processor_or_version_of_a_library(tmp_path):
    assert [run(COUNT_HITS, tmp_path), run(COUNT_HITS, tmp_path)] == [["0"], ["1"]]
    assert run(COUNT_HITS, tmp_path, NUMBA_CPU_NAME="generic") == ["0"]
    for library in ("numba", "llvmlite"):
        assert run(f"import numba, llvmlite; {library}.__version__ += '.1'{COUNT_HITS}", tmp_path) == ["0"]


TRAINING_STEP = """
import sys
from unittest.mock import patch
from numba.core import event
from kilonet import layers as L
from kilonet.backends.cpu import machine_code
from kilonet.backends.cpu.backend import CpuBackend
from tests.support.networks import EVERY_FUSION, EVERY_LAYER, random_batch, replica_of

WINOGRAD = L.Convolution(filters=32), L.Convolution(filters=32, size=3, padding=1)
generating = patch.object(machine_code, "_compile", wraps=machine_code._compile).start()
with event.install_recorder("numba:compile") as compilations:
    for layers, optimizer in (EVERY_LAYER, "sgd"), (EVERY_FUSION, "lamb"):
        recipe_keys = {"optimizer": {"name": optimizer}, "ema_decay": 0.9}
        replica = replica_of([*WINOGRAD, *layers], CpuBackend(), size=16, **recipe_keys)
        replica.accumulate(*random_batch(8, 16), 8)
        replica.update(0.1, 1)
print(bool(compilations.buffer), generating.called, "numba.np.arraymath" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_leaves_numbas_slow_imports_out(tmp_path):
    """numba.np.arraymath is imported with the rest of the compiler, and imports SciPy's linear algebra."""
    starts = [run(TRAINING_STEP, tmp_path, PYTHONPATH=str(REPOSITORY)) for _ in range(2)]
    assert starts == [["True", "True", "True"], ["False", "False", "False"]]


GENERATED_LOOP = """
import numpy as np
from unittest.mock import patch
from kilonet.backends.cpu import machine_code
from kilonet.backends.cpu.expression_loop import ExpressionLoop, clear
from kilonet.graph.activations import X

y = np.zeros(1)
clear(y)()  # compiles what every call needs
with patch.object(machine_code, "_compile", wraps=machine_code._compile) as compiling:
    ExpressionLoop([{}], 1).call([np.full(1, 5.0)], [y])()
print(int(y[0]), compiling.call_count)
"""


@pytest.mark.slow
def test_a_generated_loop_is_compiled_once_for_each_formula_and_processor(tmp_path):
    starts = [run(GENERATED_LOOP.format(formula), tmp_path) for formula in ("X * 2", "X * 3", "X + 3")]
    assert starts == [["10", "1"], ["15", "0"], ["8", "1"]]
    assert run(GENERATED_LOOP.format("X * 2"), tmp_path, NUMBA_CPU_NAME="generic") == ["10", "1"]


def test_numba_still_has_the_private_api_that_the_cache_uses(tmp_path, monkeypatch):
    """If this fails, adapt cpu/compiling.py to the new numba before raising its bound in pyproject.toml."""
    context = numba.njit(lambda: 0).targetctx
    assert hasattr(numba.njit(lambda: 0), "_cache"), "a dispatcher no longer keeps its cache in `_cache`"
    for owner, name in (CompileResult, "_reduce"), (CompileResult, "_rebuild"), (context.codegen(), "magic_tuple"):
        assert hasattr(owner, name), f"numba's {owner} no longer has `{name}`"

    def double(values):
        values[:] = values[0] * 2

    monkeypatch.setattr(loop_cache, "folder", lambda: tmp_path)
    values, first, second = np.ones(1), compiled(double), compiled(double)
    first(values)
    assert len(list(tmp_path.iterdir())) == 1, "a dispatcher no longer calls its cache's `save_overload`"
    second(values)
    assert second.stats.cache_hits, "a dispatcher no longer calls its cache's `load_overload`"
    assert values[0] == 4
    assert "NRT_incref" not in first.inspect_llvm(first.signatures[0]), "`_nrt=False` no longer has an effect"
