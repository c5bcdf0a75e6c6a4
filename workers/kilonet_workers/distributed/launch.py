"""Tells whether a launcher started this process, joins its job, and plans the launch of one that nobody started."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from kilonet.errors import InputError
from kilonet_workers.distributed.comm.base import Communicator, SingleProcess
from kilonet_workers.distributed.comm.mpi import INSTALL_HINT, MpiCommunicator, library_description, library_version
from kilonet_workers.distributed.mpiexec import Mpiexec, has_pmix, is_open_mpi, srun_plugin
from kilonet_workers.distributed.supervision import relay
from kilonet_workers.distributed.supervision.hostfile import read_hostfile, with_slots_for
from kilonet_workers.distributed.supervision.processes import ATTEMPT_VARIABLE, ancestors
from kilonet_workers.distributed.supervision.stalls import DEFAULT_LIMIT_S


@dataclass(frozen=True)
class Launch:
    """The options that say how to start a job's ranks: -n, --restarts, --hostfile and --stall-limit."""

    ranks: int | None = None
    restarts: int = 0
    hostfile: Path | None = None
    stall_limit_s: float | None = None

    @property
    def rank_stall_limit_s(self) -> float:
        """This process's stall limit. By default a lone one has none, as it may be sitting in a debugger."""
        default_s = DEFAULT_LIMIT_S if self.restarts or not is_alone() else 0
        return default_s if self.stall_limit_s is None else self.stall_limit_s

    def plan(self, run: Path | None) -> relay.Plan | None:
        """How to start the ranks that will write to `run`, or None if this process is already a rank."""
        if relay.RANKS_VARIABLE in os.environ:
            return None
        if (launched := launched_ranks()) != 1:
            self._check_against_launcher(launched)
            return None
        is_supervised = self.hostfile or (self.restarts and run)
        if not is_supervised and (self.ranks or 1) == 1:
            return None
        ranks, slots, mpiexec = self.ranks or 1, {}, None
        if self.hostfile:
            slots = with_slots_for(read_hostfile(self.hostfile), self.ranks, self.hostfile)
            ranks = self.ranks or sum(slots.values())
        if (slots or ranks > 1) and (mpiexec := find_mpiexec()) is None:
            raise InputError(f"{'--hostfile' if slots else f'-n {ranks}'}: no mpiexec was found. {INSTALL_HINT}")
        supervised_run = str(run) if run and is_supervised else None
        return relay.Plan(
            ranks=ranks,
            mpiexec=mpiexec,
            slots=slots,
            run=supervised_run,
            restarts=self.restarts if supervised_run else 0,
            stall_limit_s=DEFAULT_LIMIT_S if self.stall_limit_s is None else self.stall_limit_s,
        )

    def _check_against_launcher(self, launched: int | None) -> None:
        if self.hostfile or self.restarts:
            raise InputError(
                f"{'--hostfile' if self.hostfile else '--restarts'}: is for ranks that kilonet starts, and a launcher "
                "has started these. Give -n in place of mpirun, or under Slurm use `kilonet slurm`, which requeues"
            )
        if self.ranks not in (None, launched):
            started = launched or "its"
            raise InputError(f"-n {self.ranks}: the launcher has already started {started} ranks; leave -n out")


def launcher_environment(ranks: int) -> dict[str, str]:
    """The environment in which to start mpiexec or the relay."""
    # An interactive Slurm shell's PMI variables would lead the ranks to Slurm's PMI, and not to mpiexec's.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PMI_", "PMIX_RANK"))}
    if _is_in_interactive_shell():  # mpiexec starts ranks by srun, which would wait for the cores that the shell holds
        environment.setdefault("SLURM_OVERLAP", "1")
    environment[relay.RANKS_VARIABLE] = str(ranks)
    return environment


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
    """Whether this process runs in the shell of `srun --pty bash`, which has a rank's variables but is no rank.

    The tasks of a later srun inherit those variables too, so the process tree decides.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    processes = list(ancestors())
    has_terminal = any(process.terminal for process in processes)
    return has_terminal or not any(process.name == "slurmstepd" for process in processes)


def is_alone() -> bool:
    return launched_ranks() == 1


def has_launcher() -> bool:
    """Whether a launcher started this process, even as the only rank."""
    return not is_alone() or any(
        name in os.environ for name in (relay.RANKS_VARIABLE, "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")
    )


def attempt_token() -> str | None:
    """The token of the run's lease, if the relay holds that for this job, as it does with --restarts."""
    return os.environ.get(ATTEMPT_VARIABLE)


def is_restart() -> bool:
    return relay.RESTART_VARIABLE in os.environ


def is_repeated_command() -> bool:
    """Whether --restarts or Slurm has started this job again, some time after the user gave its command."""
    return is_restart() or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def submission() -> str | None:
    """An id that stays the same when Slurm or --restarts repeats the command. None if neither can."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get(relay.SUBMISSION_VARIABLE)


def find_mpiexec() -> Mpiexec | None:
    """The first mpiexec that fits the MPI library. A wheel's is tried first, as mpi4py prefers a wheel's library."""
    first, wants_open_mpi = None, is_open_mpi(library_version() or "")
    for folder in (sysconfig.get_path("scripts"), *os.get_exec_path()):
        if path := shutil.which("mpiexec", path=folder):
            version = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            if (found := Mpiexec(path, is_open_mpi(version))).is_open_mpi == wants_open_mpi:
                return found
            first = first or found
    return first


def refuse_launcher(command: str, otherwise: str = "with srun -n 1") -> None:
    """Raises if a launcher started a command that must run as one process."""
    if not is_alone() and (launched_ranks() or os.environ["PALS_RANKID"] != "0"):
        raise InputError(f"{command} runs as one process; start it without mpirun, or {otherwise}")


def connect() -> Communicator:
    """Joins this process's MPI job, or gives a communicator of one rank if no launcher started it."""
    if (launched := launched_ranks()) == 1:
        return SingleProcess()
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
    """Whether this library and launcher would abort inside MPI_Init, before the world's size can be checked."""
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
