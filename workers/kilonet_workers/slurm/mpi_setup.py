"""Chooses srun's --mpi plugin, and the environment variables that make the ranks load the right MPI library."""

import os
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet_workers.distributed.comm.mpi import library_description, library_version
from kilonet_workers.distributed.mpiexec import srun_plugin
from kilonet_workers.slurm.site import Site

# With either of these set, the user has already chosen the library that mpi4py loads.
_LIBRARY_VARIABLES = ("MPI4PY_MPIABI", "MPI4PY_LIBMPI")
# These make mpi4py load the cluster's library, and not the MPICH that `pip install kilonet[mpi]` brought.
# Cray's and Intel's are found through the LD_LIBRARY_PATH that their environment module sets.
_SITE_LIBRARY_VARIABLES = {
    "openmpi": {"MPI4PY_MPIABI": "openmpi"},
    "cray": {"MPI4PY_LIBMPI": "libmpi.so.12"},
    "intel": {"MPI4PY_LIBMPI": "libmpi.so.12"},
}
_LIBRARY_OF_PLUGIN = {"pmix": "openmpi", "cray_shasta": "cray"}
_PMI_FOLDERS = ("/usr/lib64", "/usr/lib64/slurm", "/usr/lib/x86_64-linux-gnu", "/usr/local/lib", "/opt/slurm/lib")


class MpiSetup(NamedTuple):
    """What the batch script needs to start MPI, with warnings for the user about that choice."""

    plugin: str | None  # srun's --mpi; None leaves it to the site's default
    environment: dict[str, str]
    warnings: list[str]


def mpi_setup(site: Site, nodes: int, ranks: int) -> MpiSetup:
    """Goes by the site's `mpi`, which names a library or a plugin, or else by the library that loads on this host."""
    variables = os.environ | site.environment
    uses_pip_mpich = any(distributions(name="mpich")) and not any(name in variables for name in _LIBRARY_VARIABLES)
    # The library that loads here need not be the one that the site's modules or variables will bring.
    may_differ = (site.modules and not uses_pip_mpich) or any(name in site.environment for name in _LIBRARY_VARIABLES)
    description = library_description() if library_version() and not may_differ else ""
    is_intel = "intel" in description.lower().partition("\n")[0]
    flavour = site.mpi or ("intel" if is_intel else "")
    library = _LIBRARY_OF_PLUGIN.get(flavour.partition("_v")[0], flavour)  # a plugin may have a version: pmix_v4
    environment = dict(_SITE_LIBRARY_VARIABLES.get(library, {}) if uses_pip_mpich else {})

    plugin = _choose_plugin(flavour, description)
    if library == "intel" and ranks > 1 and "I_MPI_PMI_LIBRARY" not in variables:
        environment["I_MPI_PMI_LIBRARY"] = _find_pmi2_library()

    warnings = []
    if uses_pip_mpich and library not in _SITE_LIBRARY_VARIABLES and nodes > 1:
        warnings.append(
            f"{nodes} nodes would talk through the mpi extra's MPICH, which was not built for this site's fabric and "
            "may fall back to TCP. Give --mpi with the site's library and list its module, or `pip uninstall mpich`"
        )
    modules = *site.modules, variables.get("LOADEDMODULES", "")
    if library == "cray" and not any("cray-mpich-abi" in name for name in modules):
        warnings.append("mpi4py can load Cray MPICH only with the module cray-mpich-abi; add it to the site's modules")
    if plugin is None and ranks > 1:
        warnings.append(
            "the MPI library is not known here, so srun takes the site's default --mpi; give --mpi to choose"
        )
    return MpiSetup(plugin, environment, warnings)


def _choose_plugin(flavour: str, description: str) -> str | None:
    """srun's --mpi. `description` is the version text of the library that the nodes will load, or empty if unknown."""
    # An MPICH's plugin depends on how it was built, which only its description tells.
    if not flavour or (flavour == "mpich" and "mpich" in description.lower()):
        return srun_plugin(description)
    if flavour == "mpich" or flavour in _SITE_LIBRARY_VARIABLES:
        return srun_plugin(flavour)
    return flavour  # the site named a plugin


def _find_pmi2_library() -> str:
    folders = *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *_PMI_FOLDERS
    for folder in folders:
        if found := sorted(Path(folder).glob("libpmi2.so*")):
            return str(found[0])
    raise InputError(
        "Intel MPI needs Slurm's libpmi2.so under srun, and it was not found. Give its path as I_MPI_PMI_LIBRARY in "
        "the site file's environment"
    )
