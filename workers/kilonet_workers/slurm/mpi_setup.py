"""How srun and the MPI library will find each other on the nodes."""

import os
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from kilonet.errors import InputError
from kilonet_workers.distributed.comm.mpi import library_description, library_version
from kilonet_workers.distributed.mpiexec import srun_plugin
from kilonet_workers.slurm.site import Site

_LIBRARY_VARIABLES = ("MPI4PY_MPIABI", "MPI4PY_LIBMPI")
# What makes mpi4py pass over the mpi extra's MPICH. Cray's and Intel's are found by their module's LD_LIBRARY_PATH.
_SITES_OWN = {
    "openmpi": {"MPI4PY_MPIABI": "openmpi"},
    "cray": {"MPI4PY_LIBMPI": "libmpi.so.12"},
    "intel": {"MPI4PY_LIBMPI": "libmpi.so.12"},
}
_PLUGIN_NEEDS = {"pmix": "openmpi", "cray_shasta": "cray"}
_PMI_FOLDERS = ("/usr/lib64", "/usr/lib64/slurm", "/usr/lib/x86_64-linux-gnu", "/usr/local/lib", "/opt/slurm/lib")


class MpiSetup(NamedTuple):
    plugin: str | None  # srun's --mpi; None leaves it to the site's default
    environment: dict[str, str]
    warnings: list[str]


def mpi_setup(site: Site, nodes: int, ranks: int) -> MpiSetup:
    given = os.environ | site.environment
    has_extra = any(distributions(name="mpich")) and not any(name in given for name in _LIBRARY_VARIABLES)
    # The library that loads here need not be the one that the site's modules or variables will bring.
    may_differ = (site.modules and not has_extra) or any(name in site.environment for name in _LIBRARY_VARIABLES)
    description = library_description() if library_version() and not may_differ else ""
    flavour = site.mpi or ("intel" if "intel" in description.lower().partition("\n")[0] else "")
    family = _PLUGIN_NEEDS.get(flavour.partition("_v")[0], flavour)
    environment = dict(_SITES_OWN.get(family, {}) if has_extra else {})

    if flavour in ("", "mpich"):
        is_as_named = not flavour or "mpich" in description.lower()
        plugin = srun_plugin(description if is_as_named else flavour)
    else:
        plugin = srun_plugin(flavour) if flavour in _SITES_OWN else flavour
    if family == "intel" and ranks > 1 and "I_MPI_PMI_LIBRARY" not in given:
        environment["I_MPI_PMI_LIBRARY"] = _slurms_pmi_library()

    warnings = []
    if has_extra and family not in _SITES_OWN and nodes > 1:
        warnings.append(
            f"{nodes} nodes would talk through the mpi extra's MPICH, which was not built for this site's fabric and "
            "may fall back to TCP. Give --mpi with the site's library and list its module, or `pip uninstall mpich`"
        )
    if family == "cray" and not any(
        "cray-mpich-abi" in name for name in (*site.modules, given.get("LOADEDMODULES", ""))
    ):
        warnings.append("mpi4py can load Cray MPICH only with the module cray-mpich-abi; add it to the site's modules")
    if plugin is None and ranks > 1:
        warnings.append(
            "the MPI library is not known here, so srun takes the site's default --mpi; give --mpi to choose"
        )
    return MpiSetup(plugin, environment, warnings)


def _slurms_pmi_library() -> str:
    folders = *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *_PMI_FOLDERS
    for path in (path for folder in folders for path in sorted(Path(folder).glob("libpmi2.so*"))):
        return str(path)
    raise InputError(
        "Intel MPI needs Slurm's libpmi2.so under srun, and it was not found. Give its path as I_MPI_PMI_LIBRARY in "
        "the site file's environment"
    )
