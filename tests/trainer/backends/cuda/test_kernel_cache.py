"""The cache of compiled code, as the ranks of a node use it."""

import errno
import fcntl
import os
import subprocess
import sys
import tempfile

import pytest

from kilonet import InputError
from kilonet.backends.cuda.gpu.compiler import cubin_file
from kilonet.backends.cuda.kernel_cache import cached
from kilonet.backends.cuda.sources import Module
from tests.support.commands import HANG_S

RANK = """
import sys, time
from kilonet.backends.cuda.kernel_cache import cached

def build(path):
    print("built")
    path.write_text("co")
    time.sleep(0.3)
    path.write_text("code")

assert cached("kernel", 1, build).read_text() == "code"
"""

KILLED_RANK = """
import os, signal
from kilonet.backends.cuda.kernel_cache import cached

cached("kernel", 1, lambda path: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "node").mkdir()
    monkeypatch.setenv("KILONET_CACHE", str(tmp_path / "home/cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "node"))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.mark.parametrize("home_is_usable", [True, False])
def test_the_ranks_of_a_node_build_once(tmp_path, home_is_usable):
    if not home_is_usable:
        (tmp_path / "home").touch()  # stops root too, as permissions would not
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert "".join(rank.communicate()[0] for rank in ranks) == "built\n"
    assert [rank.returncode for rank in ranks] == [0] * 4
    (kept,) = (path for path in tmp_path.rglob("*") if path.is_file() and path.name != "home")
    assert kept.is_relative_to(tmp_path / ("home" if home_is_usable else "node"))


def test_a_rank_that_is_killed_while_building_blocks_no_other(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_RANK], check=False).returncode == -9
    assert list(tmp_path.rglob("*.lock"))
    assert subprocess.check_output([sys.executable, "-c", RANK], text=True, timeout=HANG_S) == "built\n"
    assert not list(tmp_path.rglob("*.lock"))


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_file_system_without_locks_still_builds(monkeypatch, tmp_path, error):
    def refuse(descriptor, operation):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert cached("kernel", 1, lambda path: path.write_text("code")).read_text() == "code"
    assert not list(tmp_path.rglob("*.lock"))


def test_a_failed_build_leaves_nothing():
    def fail(path):
        path.write_text("half")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        cached("kernel", 1, fail)
    assert cached("kernel", 1, lambda path: path.write_text("whole")).read_text() == "whole"


def test_a_local_folder_that_others_can_write_to_is_refused(tmp_path):
    folder = tmp_path / f"node/kilonet-kernels-{os.getuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(InputError, match="TMPDIR"):
        cached("kernel", 1, print)


def test_each_gpu_and_set_of_defines_has_its_own_code():
    bf16, float32 = (Module.of("local_response.cu", {"OPERAND": name}) for name in ("bf16", "float"))
    files = [cubin_file(*case) for case in ((bf16, 80), (bf16, 90), (float32, 80), (bf16, 80))]
    assert len({file.read_bytes() for file in files}) == 3 and files[0] == files[3]
    assert files[0].read_bytes().startswith(b"\x7fELF")
