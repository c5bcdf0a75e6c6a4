"""A real, small file system that a test can fill."""

import errno
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.commands import need


@contextmanager
def small_disk(folder, size):
    """Mounted on folder/disk where only its own shell sees it. Gives a path to it, and a way to remount it."""
    need(subprocess.run(["unshare", "-rm", "true"]).returncode == 0, "user namespaces")
    (folder / "disk").mkdir()
    with subprocess.Popen(
        ["unshare", "-rm", "sh"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as shell:

        def mount(arguments):
            shell.stdin.write(f"mount {arguments}; echo $?\n")
            assert shell.stdout.readline() == "0\n"

        mount(f"-t tmpfs -o size={size} tmpfs disk")
        yield Path(f"/proc/{shell.pid}/root{folder}/disk"), mount


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
