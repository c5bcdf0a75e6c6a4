"""How launchers differ: the command line of mpiexec, and the plugin that srun needs for an MPI library."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# These describe the machine or the login that they were set on.
_NOT_FORWARDED = re.compile(r"OMPI_.*|SSH_.*|XDG_(RUNTIME|SESSION)_.*|HOST(NAME)?|DISPLAY|TMPDIR|_")


class Mpiexec(NamedTuple):
    """An mpiexec program, of Open MPI or of the MPICH family."""

    path: str
    is_open_mpi: bool

    def keeps_a_child(self, environment: Mapping[str, str]) -> bool:
        """Whether it has a child process for as long as its ranks run. Hydra does, unless PBS starts its proxies."""
        return Path(self.path).resolve().with_name("hydra_pmi_proxy").exists() and not (
            self.is_open_mpi or "PBS_JOBID" in environment
        )

    def words(self, ranks: int, environment: Mapping[str, str], hosts: Mapping[str, int] | None = None) -> list[str]:
        """The command line up to the program's name. `hosts` gives the number of ranks on each host."""
        words, placed = [self.path], ",".join(f"{name}:{count}" for name, count in (hosts or {}).items())
        if self.is_open_mpi:
            # Open MPI would bind each rank to one core, which starves its loader.
            words += "--bind-to", "none", "--oversubscribe", *(["--allow-run-as-root"] if os.geteuid() == 0 else [])
            # To other hosts it forwards only its own variables, and would lose those of the site's modules.
            forwarded = (name for name in environment if name.isidentifier() and not _NOT_FORWARDED.fullmatch(name))
            words += (word for name in forwarded for word in ("-x", name))
        if placed:
            words += "--host" if self.is_open_mpi else "-hosts", placed
        return [*words, "-n", str(ranks)]


def is_open_mpi(description: str) -> bool:
    return "openmpi" in re.sub(r"[ -]", "", description.lower())


def srun_plugin(description: str) -> str | None:
    """The value of srun's --mpi for a library. None for one that is not known."""
    words = description.lower()
    if "cray" in words:
        return "cray_shasta"
    if is_open_mpi(words) or has_pmix(words):
        return "pmix"
    return "pmi2" if re.search("mpich|mvapich|intel", words) else None


def has_pmix(description: str) -> bool:
    """Whether an MPICH was built with PMIx, by the options in its description."""
    return bool(re.search(r"--with-pmi=pmix|--with-pmix(?!=no)|--with-pmilib=pmix", description.lower()))
