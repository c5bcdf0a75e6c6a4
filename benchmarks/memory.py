"""Runs `kilonet train` with the given arguments, and prints each process's resident memory after each epoch."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def python_processes(pid: int) -> Iterator[tuple[str, float]]:
    """The role and megabytes of each Python process at or below this process."""
    process = Path("/proc", str(pid))
    program, *arguments = (process / "cmdline").read_text().split("\0")
    if "python" in Path(program).name:
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        role = next((role for role in ("sentinel", "relay") if role in "".join(arguments[:3])), "rank")
        role = "loader" if "-c" in arguments else role
        yield role, int(status["VmRSS"].split()[0]) * 1024 / 1e6
    for child in (process / "task" / str(pid) / "children").read_text().split():
        yield from python_processes(int(child))


def main() -> None:
    command = [sys.executable, "-m", "kilonet_workers", "train", *sys.argv[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout is not None
        for line in job.stdout:
            if "  validation  " in line:
                memory = ", ".join(f"{role} {megabytes:.0f} MB" for role, megabytes in python_processes(job.pid))
                print(f"{line.strip()}  |  {memory}", flush=True)
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()
