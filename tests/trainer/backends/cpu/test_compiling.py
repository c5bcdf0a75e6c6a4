import os
import subprocess
import sys

import pytest

PLACES = ["NUMBA_CACHE_DIR", "KILONET_CACHE", "TMPDIR"]
COUNT_HITS = """
import numpy as np
from kilonet.backends.cpu.sums import _add_to_first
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
