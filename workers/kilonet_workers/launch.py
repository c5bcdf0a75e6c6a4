"""Starts ranks through mpiexec, and tells whether a launcher started this process."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from typing import NoReturn

from kilonet.errors import InputError
from kilonet_workers.comm.base import Communicator, Solo
from kilonet_workers.comm.mpi import INSTALL_HINT, MpiCommunicator, library_description, library_version
from kilonet_workers.terminal import COLUMNS_VARIABLE, terminal_columns

_RANKS_VARIABLE = "KILONET_RANKS"
_MPIRUN_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# Slurm's comes last: under MPICH's mpirun it counts proxies, not ranks.
_SIZE_VARIABLES = (_RANKS_VARIABLE, *_MPIRUN_VARIABLES, "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """How many processes the launcher says it started; 1 with no launcher."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), 1)


def find_mpiexec() -> str | None:
    """The first that fits the library. A wheel's leads, because mpi4py loads that library ahead of the system's."""
    folders = (sysconfig.get_path("scripts"), *os.get_exec_path())
    found = [path for folder in folders if (path := shutil.which("mpiexec", path=folder))]
    wants_open_mpi = _is_open_mpi(library_version() or "")
    return next((path for path in found if _comes_with_open_mpi(path) == wants_open_mpi), found[0] if found else None)


def has_launcher() -> bool:
    return launched_ranks() > 1 or any(name in os.environ for name in _MPIRUN_VARIABLES)


def refuse_launcher(command: str) -> None:
    if launched_ranks() > 1:
        raise InputError(f"{command} runs as one process; start it without mpirun, or with srun -n 1")


def start_ranks(ranks: int | None, stops_on_signals: bool) -> None:
    """If `ranks` asks for a job that nobody started, becomes its launcher and does not return."""
    launched = launched_ranks()
    if launched == 1 and ranks is not None and ranks > 1:
        _become_launcher(ranks, stops_on_signals)
    if ranks not in (None, launched):
        raise InputError(f"-n {ranks}: the launcher has already started {launched} ranks; leave -n out")


def connect() -> Communicator:
    """Joins this process's job."""
    launched = launched_ranks()
    if launched == 1:
        return Solo()
    if _would_abort(library_description()):
        raise _mismatch(f"the launcher started {launched} processes in a way that MPI cannot join")
    comm = MpiCommunicator()
    if comm.size != launched:
        raise _mismatch(f"the launcher started {launched} processes, but MPI joined {comm.size}")
    return comm


def srun_plugin(library: str) -> str:
    """The value of srun's --mpi for a library, by its name or description."""
    return "pmix" if _is_open_mpi(library) else "pmi2"


def _would_abort(library: str) -> bool:
    """The pairs that end inside MPI_Init, before any check of the world's size."""
    has_pmix = "PMIX_RANK" in os.environ
    if _is_open_mpi(library):
        return not has_pmix and "PMI_FD" not in os.environ and "PMI_PORT" not in os.environ
    return library.startswith("MPICH") and "pmix" not in library.lower() and has_pmix and "PMI_SIZE" not in os.environ


def _mismatch(symptom: str) -> InputError:
    library = library_version() or ""
    family = "Open MPI" if _is_open_mpi(library) else "that library"
    return InputError(
        f"{symptom}, so it does not match the MPI library ({library}). Use {family}'s own mpirun, or "
        f"srun --mpi={srun_plugin(library)}; or load the launcher's library by setting MPI4PY_LIBMPI to its libmpi.so"
    )


def _is_open_mpi(description: str) -> bool:
    return "openmpi" in re.sub(r"[ -]", "", description.lower())


def _become_launcher(ranks: int, stops_on_signals: bool) -> NoReturn:
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise InputError(f"-n {ranks}: no mpiexec was found. {INSTALL_HINT}")
    environment = os.environ | {_RANKS_VARIABLE: str(ranks)}
    if columns := terminal_columns():
        environment[COLUMNS_VARIABLE] = str(columns)
    python = sys.executable, "-P", "-m"
    command = [mpiexec, *_launcher_options(mpiexec), "-n", str(ranks), *python, "kilonet_workers", *sys.argv[1:]]
    if stops_on_signals:
        command[:0] = *python, "kilonet_workers.supervision.relay"
    sys.stdout.flush()
    # Replacing this process frees its memory, and leaves nothing else for signals and the exit status to pass through.
    os.execve(command[0], command, environment)


@cache
def _comes_with_open_mpi(mpiexec: str) -> bool:
    return _is_open_mpi(subprocess.run([mpiexec, "--version"], capture_output=True, text=True, check=False).stdout)


def _launcher_options(mpiexec: str) -> list[str]:
    if not _comes_with_open_mpi(mpiexec):
        return []
    # Open MPI would bind each rank to one core, which starves its loader.
    return ["--bind-to", "none", "--oversubscribe", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
