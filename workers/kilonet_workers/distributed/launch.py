"""Starts ranks, and tells whether a launcher started this process."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from kilonet.errors import InputError
from kilonet_workers.cli.terminal import COLUMNS_VARIABLE, terminal_columns
from kilonet_workers.distributed.comm.base import Communicator, Solo
from kilonet_workers.distributed.comm.mpi import INSTALL_HINT, MpiCommunicator, library_description, library_version
from kilonet_workers.distributed.mpiexec import Mpiexec, has_pmix, is_open_mpi, srun_plugin
from kilonet_workers.distributed.supervision import relay
from kilonet_workers.distributed.supervision.hostfile import read_hostfile, with_slots_for
from kilonet_workers.distributed.supervision.processes import ATTEMPT_VARIABLE, ancestors
from kilonet_workers.distributed.supervision.stalls import DEFAULT_LIMIT_S


@dataclass(frozen=True)
class Launch:
    """What the command line asks for."""

    ranks: int | None = None
    restarts: int = 0
    hostfile: Path | None = None
    stall_limit_s: float | None = None

    @property
    def own_stall_limit_s(self) -> float:
        """One process that nothing restarts may be sitting in a debugger."""
        default_s = DEFAULT_LIMIT_S if self.restarts or not is_alone() else 0
        return default_s if self.stall_limit_s is None else self.stall_limit_s


def launched_ranks() -> int | None:
    """How many processes the launcher says it started: 1 with no launcher, and None if it does not say."""
    names = [relay.RANKS_VARIABLE, "OMPI_COMM_WORLD_SIZE"]
    if not _is_in_interactive_shell():
        # Slurm's comes last: under MPICH's mpirun it counts proxies, not ranks.
        names += "PMI_SIZE", *(() if "PALS_RANKID" in os.environ else ("SLURM_STEP_NUM_TASKS",))
    elif "MPI_LOCALNRANKS" in os.environ:  # MPICH's mpirun has replaced the shell's PMI_SIZE
        names.append("PMI_SIZE")
    sizes = (int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal())
    return next(sizes, None if "PALS_RANKID" in os.environ else 1)


def _is_in_interactive_shell() -> bool:
    """Of `srun --pty bash`, which has the variables of a rank and is none. The tasks of a later srun inherit them."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    line = list(ancestors())
    return any(own.terminal for own in line) or not any(own.name == "slurmstepd" for own in line)


def is_alone() -> bool:
    return launched_ranks() == 1


def has_launcher() -> bool:
    return not is_alone() or any(
        name in os.environ for name in (relay.RANKS_VARIABLE, "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
    )


def attempt_token() -> str | None:
    """Of the lease that the relay holds for this job, if it does."""
    return os.environ.get(ATTEMPT_VARIABLE)


def is_restart() -> bool:
    return relay.RESTART_VARIABLE in os.environ


def find_mpiexec() -> Mpiexec | None:
    """The first that fits the library. A wheel's leads, because mpi4py loads that library ahead of the system's."""
    first, wants_open_mpi = None, is_open_mpi(library_version() or "")
    for folder in (sysconfig.get_path("scripts"), *os.get_exec_path()):
        if path := shutil.which("mpiexec", path=folder):
            version = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            if (found := Mpiexec(path, is_open_mpi(version))).is_open_mpi == wants_open_mpi:
                return found
            first = first or found
    return first


def refuse_launcher(command: str) -> None:
    if not is_alone() and (launched_ranks() or os.environ["PALS_RANKID"] != "0"):
        raise InputError(f"{command} runs as one process; start it without mpirun, or with srun -n 1")


def start_ranks(launch: Launch, run: Path | None = None, *, stops_on_signals: bool) -> None:
    """If it asks for a job that nobody started, becomes its launcher and does not return."""
    if relay.RANKS_VARIABLE in os.environ:  # this is one of them
        return
    is_supervised, launched = launch.hostfile or (launch.restarts and run), launched_ranks()
    if launched == 1:
        if is_supervised or (launch.ranks or 1) > 1:
            _become_launcher(launch, run if is_supervised else None, stops_on_signals)
    elif launch.hostfile or launch.restarts:
        raise InputError(
            f"{'--hostfile' if launch.hostfile else '--restarts'}: is for ranks that kilonet starts, and a launcher "
            "has started these. Give -n in place of mpirun, or under Slurm use `kilonet slurm`, which requeues"
        )
    elif launch.ranks not in (None, launched):
        raise InputError(f"-n {launch.ranks}: the launcher has already started {launched or 'its'} ranks; leave -n out")


def connect() -> Communicator:
    """Joins this process's job."""
    if (launched := launched_ranks()) == 1:
        return Solo()
    started = f"the launcher started {launched or 'its'} processes"
    if launched and _would_abort(library_description()):
        raise _mismatch(f"{started} in a way that MPI cannot join")
    comm = MpiCommunicator()
    if launched is None:  # HPE's PALS tells only each rank's number, and how many share its node
        is_whole = str(comm.rank) == os.environ["PALS_RANKID"] and comm.size >= int(
            os.environ.get("PALS_LOCAL_SIZE", 1)
        )
    else:
        is_whole = comm.size == launched
    if not is_whole:
        raise _mismatch(f"{started}, but MPI joined {comm.size}")
    return comm


def _would_abort(library: str) -> bool:
    """The pairs that end inside MPI_Init, before any check of the world's size."""
    under_pmix = "PMIX_RANK" in os.environ
    if is_open_mpi(library):
        return not under_pmix and "PMI_FD" not in os.environ and "PMI_PORT" not in os.environ
    return library.startswith("MPICH") and not has_pmix(library) and under_pmix and "PMI_SIZE" not in os.environ


def _mismatch(symptom: str) -> InputError:
    library, plugin = library_version() or "", srun_plugin(library_description())
    family = "Open MPI" if is_open_mpi(library) else "that library"
    return InputError(
        f"{symptom}, so it does not match the MPI library ({library}). Use {family}'s own mpirun, or "
        f"srun --mpi={plugin or 'PLUGIN'}; or load the launcher's library by setting MPI4PY_LIBMPI to its libmpi.so"
    )


def _become_launcher(launch: Launch, run: Path | None, stops_on_signals: bool) -> NoReturn:
    ranks, slots, mpiexec = launch.ranks or 1, {}, None
    if launch.hostfile:
        slots = with_slots_for(read_hostfile(launch.hostfile), launch.ranks, launch.hostfile)
        ranks = launch.ranks or sum(slots.values())
    if (slots or ranks > 1) and (mpiexec := find_mpiexec()) is None:
        raise InputError(f"{'--hostfile' if slots else f'-n {ranks}'}: no mpiexec was found. {INSTALL_HINT}")
    # An interactive shell's would lead the ranks to Slurm's PMI, and not to mpiexec's.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PMI_", "PMIX_RANK"))}
    if _is_in_interactive_shell():  # mpiexec starts ranks by srun, which would wait for the cores that the shell holds
        environment.setdefault("SLURM_OVERLAP", "1")
    environment[relay.RANKS_VARIABLE] = str(ranks)
    if columns := terminal_columns():
        environment[COLUMNS_VARIABLE] = str(columns)
    python = sys.executable, "-P", "-m"
    command = [*python, "kilonet_workers", *sys.argv[1:]]
    if mpiexec and not (stops_on_signals or slots):
        command[:0] = mpiexec.words(ranks, environment)
    else:
        limit_s = DEFAULT_LIMIT_S if launch.stall_limit_s is None else launch.stall_limit_s
        plan = relay.Plan(ranks, mpiexec, slots, str(run) if run else None, launch.restarts if run else 0, limit_s)
        command[:0] = *python, relay.__name__, json.dumps(plan)
    sys.stdout.flush()
    # Replacing this process frees its memory, and leaves nothing else for signals and the exit status to pass through.
    os.execve(command[0], command, environment)
