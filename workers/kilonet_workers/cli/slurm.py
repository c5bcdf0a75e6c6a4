"""kilonet slurm."""

import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.selection import DeviceName
from kilonet.errors import InputError
from kilonet.host.formatting import printable
from kilonet.host.storage_faults import naming_full_disk
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import STANDARD_OUTPUT, say
from kilonet_workers.cli.training_options import Origin, Training, as_arguments, with_option_groups
from kilonet_workers.distributed.comm.mpi import INSTALL_HINT, library_version
from kilonet_workers.distributed.supervision.stalls import DEFAULT_LIMIT_S
from kilonet_workers.run.directory import RunDirectory
from kilonet_workers.slurm.mpi_setup import mpi_setup
from kilonet_workers.slurm.preflight import LoginPreflight
from kilonet_workers.slurm.resources import Allocation
from kilonet_workers.slurm.script import BatchJob, batch_script
from kilonet_workers.slurm.site import load_site
from kilonet_workers.sweep.planning import plan_sweep


@with_option_groups
def slurm(
    recipe: options.RecipeArgument,
    data: options.Data,
    out: options.Out,
    overrides: options.Overrides = None,
    nodes: Annotated[int, typer.Option("--nodes", "-N", min=1, metavar="N")] = 1,
    submit: Annotated[bool, typer.Option("--submit", help="Give the script to sbatch instead of printing it.")] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="A job array, with a run under RUN for each combination of values."),
    ] = None,
    site: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Defaults for the options below; by default ~/.config/kilonet/site.yaml."),
    ] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    time: Annotated[str | None, typer.Option(metavar="H:MM:SS", help="Of one allocation, not of the run.")] = None,
    gpus_per_node: Annotated[str | None, typer.Option(metavar="[TYPE:]N")] = None,
    ranks_per_node: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default one a GPU, or 1.")] = None,
    cpus_per_rank: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default 8 with GPUs.")] = None,
    mem: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of a node. By default an estimate of what the job needs.")
    ] = None,
    mpi: Annotated[
        str | None, typer.Option(metavar="FLAVOUR", help="mpich, openmpi, cray, intel, or a value of srun's --mpi.")
    ] = None,
    device: Annotated[str | None, options.device_option("By default cuda with GPUs, and otherwise auto.")] = None,
    inputs_on_nodes: Annotated[
        bool,
        typer.Option("--inputs-on-nodes", help="Only the nodes see the data or the weights, so do not check them."),
    ] = False,
    *,
    origin: Origin,
    training: Training,
) -> None:
    """Print or submit a batch script that trains, saves when Slurm signals, and requeues until the run has finished."""
    sizes = {
        "gpus_per_node": gpus_per_node,
        "ranks_per_node": ranks_per_node,
        "cpus_per_rank": cpus_per_rank,
        "mem": mem,
    }
    settings = load_site(site, {"partition": partition, "account": account, "time": time, "mpi": mpi, **sizes})
    device = device or (DeviceName.CUDA if settings.gpu_count(nodes) else None)
    allocation = Allocation(settings, nodes, device or DeviceName.AUTO)
    setup = mpi_setup(settings, nodes, nodes * allocation.ranks_per_node)
    request = replace(training.request(recipe, data, out, overrides, origin), device=allocation.device)
    preflight = LoginPreflight(allocation, sees_inputs=not inputs_on_nodes)
    runs = plan_sweep(replace(request, out=out.absolute()), sweep, preflight) if sweep else []
    if not sweep:
        preflight.check(request)
    mem_option = allocation.mem_option(preflight.memory_mb)
    if submit:
        _check_can_submit(allocation, [run.path for run in runs] or [out])
    if allocation.device == DeviceName.AUTO and allocation.is_on_host:
        preflight.warn(["the job asks for no GPU; give --gpus-per-node, or --device cpu"])
    preflight.warn(setup.warnings)

    stall_limit = DEFAULT_LIMIT_S if training.stall_limit is None else training.stall_limit
    training = replace(training, val=training.val and training.val.absolute(), stall_limit=stall_limit)
    words = ["--data", str(data.absolute())]
    if device:
        words += "--device", device
    words += as_arguments(origin, training)
    name = f"kilonet-{printable(out.resolve().name)}"
    job = BatchJob(name, allocation, mem_option, setup, out.absolute(), [recipe, *words, *(overrides or ())], runs)
    if submit:
        _submit(job)
    else:
        with naming_full_disk(STANDARD_OUTPUT):
            sys.stdout.buffer.write(batch_script(job).encode())
            sys.stdout.flush()


def _check_can_submit(allocation: Allocation, runs: list[Path]) -> None:
    if not allocation.is_on_host and find_spec("cupy") is None:
        raise InputError(
            f"--submit: the job would use GPUs, and {sys.executable} has no CuPy; pip install '.[cuda12]', or cuda13"
        )
    if allocation.nodes * allocation.ranks_per_node > 1 and not allocation.site.modules and not library_version():
        raise InputError(f"--submit: the job has several ranks, and no MPI library was found. {INSTALL_HINT}")
    if shutil.which("sbatch") is None:
        raise InputError(
            "--submit: sbatch was not found; run this on a login node, or leave --submit out for the script"
        )
    for run in runs:
        RunDirectory(run).check_free()


def _submit(job: BatchJob) -> None:
    done = subprocess.run(["sbatch"], input=batch_script(job), capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise InputError(f"sbatch refused the job: {' '.join(done.stderr.split())}")
    sys.stderr.write(done.stderr)
    say(done.stdout.strip())
