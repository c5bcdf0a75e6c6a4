"""Starts ranks through mpiexec, and tells whether a launcher started this process."""

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import NoReturn

from kilonet.errors import InputError
from kilonet_workers.comm.base import Communicator, Solo
from kilonet_workers.comm.mpi import INSTALL_HINT, MpiCommunicator
from kilonet_workers.terminal import COLUMNS_VARIABLE, terminal_columns

_RANKS_VARIABLE = "KILONET_RANKS"
# Slurm's comes last: under MPICH's mpirun it counts proxies, not ranks.
_SIZE_VARIABLES = (_RANKS_VARIABLE, "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_ranks() -> int:
    """How many processes the launcher says it started; 1 with no launcher."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), 1)


def find_mpiexec() -> str | None:
    """An MPI wheel's launcher comes first, because mpi4py loads that wheel's library ahead of the system's."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def connect(ranks: int | None) -> Communicator:
    """Joins this process's job. If `ranks` asks for a job that nobody started, becomes its launcher."""
    launched = launched_ranks()
    if launched == 1:
        if ranks is not None and ranks > 1:
            _become_launcher(ranks)
        return Solo()
    if ranks not in (None, launched):
        raise InputError(f"-n {ranks}: the launcher has already started {launched} ranks; leave -n out")
    comm = MpiCommunicator()
    if comm.size != launched:
        raise InputError(
            f"the launcher started {launched} processes, but MPI joined {comm.size}, so it does not match the MPI "
            "library. Use kilonet's own -n, or the mpirun that `kilonet doctor` names; "
            "for srun, try --mpi=pmi2 with MPICH and --mpi=pmix with Open MPI"
        )
    return comm


def _become_launcher(ranks: int) -> NoReturn:
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise InputError(f"-n {ranks}: no mpiexec was found. {INSTALL_HINT}")
    environment = os.environ | {_RANKS_VARIABLE: str(ranks)}
    if columns := terminal_columns():
        environment[COLUMNS_VARIABLE] = str(columns)
    command = [mpiexec, *_launcher_options(mpiexec), "-n", str(ranks), sys.executable, "-P", "-m", "kilonet_workers"]
    sys.stdout.flush()
    # Replacing this process lets signals and the exit status pass straight between the user and mpiexec.
    os.execve(mpiexec, [*command, *sys.argv[1:]], environment)


def _launcher_options(mpiexec: str) -> list[str]:
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, check=False).stdout
    if "open-mpi" not in version.lower().replace(" ", "-"):
        return []
    # Open MPI would bind each rank to one core, which starves its loader.
    return ["--bind-to", "none", "--oversubscribe", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
