"""kilonet bench."""

import math
from collections import defaultdict
from typing import Annotated

import typer

from kilonet.backends.base import Limits
from kilonet.backends.selection import DeviceName, device_name, gpu_for, open_backend
from kilonet.config.recipe import MAX_IMAGE_SIZE, Recipe
from kilonet.errors import InputError, RecipeUse
from kilonet.formats.criteria import network_for_costs
from kilonet.host.formatting import counted
from kilonet.models.lookup import load_blueprint
from kilonet.runtime import self_test
from kilonet_workers.bench.allreduce import AllreduceTimes, time_allreduce
from kilonet_workers.bench.loader import time_loader
from kilonet_workers.bench.step import KernelTime, StepTimer
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import complain, say, say_table
from kilonet_workers.data.discovery import open_images
from kilonet_workers.data.loading.custom import custom_function
from kilonet_workers.distributed.comm.allreduce import open_reducer
from kilonet_workers.distributed.exit_status import FAILED
from kilonet_workers.distributed.supervision.stalls import DEFAULT_LIMIT_S

app = typer.Typer(no_args_is_help=True, help="Time the parts of training.", rich_markup_mode=None)

_TARGET_S = 5.0
_LATENCY_BYTES = 256


@app.command()
def step(
    model: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's or model's name, or its file.")],
    overrides: options.Overrides = None,
    batch: Annotated[int, typer.Option(min=1, help="Images in the one micro-batch.")] = 32,
    image_size: Annotated[int | None, typer.Option(min=1, help="By default the recipe's, or 224.")] = None,
    device: options.Device = DeviceName.AUTO,
    threads: options.Threads = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Timed updates; by default about five seconds' worth.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Give each kernel's time beside its limits.")] = False,
    as_json: options.Json = False,
) -> None:
    """Time forward, backward and update on random images, with 1,000 classes and no loader."""
    shape = f"batch={batch}", f"micro_batch={batch}", *_at_size(image_size)
    blueprint = load_blueprint(model, [*shape, *(overrides or ())])
    blueprint.check(RecipeUse.STEP)
    recipe, network = blueprint.recipe, blueprint.network()
    blueprint.check(RecipeUse.STEP, network)
    backend = open_backend(device, recipe.precision, threads=threads)
    self_test.run_once(backend)
    # Before the arena is allocated, which may leave no room for it.
    limits = backend.measure_limits() if profile else None
    timer = StepTimer(network_for_costs(network, recipe), recipe, backend)
    steps = steps or timer.steps_in(_TARGET_S)
    step_s = timer.seconds_for(steps) / steps
    kernels = timer.profile(limits) if limits else []
    if timer.replica.totals().updates_since_divergence:
        complain(f"{network.source}: the loss or a gradient was not finite, so the timing is void")
        raise typer.Exit(FAILED)
    images_per_s = recipe.batch / step_s
    if as_json:
        result = {"images_per_s": images_per_s, "step_ms": 1e3 * step_s, "steps": steps, "device": backend.description}
        details = {"limits": limits._asdict(), "kernels": [kernel._asdict() for kernel in kernels]} if limits else {}
        options.print_json(result | details)
        return
    if limits:
        _say_profile(kernels, limits)
    say(f"{network.source}, batch {recipe.batch} at {recipe.training_sides}, on {backend.description}")
    say(f"{images_per_s:,.1f} images/s, {1e3 * step_s:,.1f} ms a step, over {steps} steps")


def _say_profile(kernels: list[KernelTime], limits: Limits) -> None:
    def figures(group: list[KernelTime]) -> tuple[str, ...]:
        times = [(kernel.ms, kernel.compute_ms, kernel.memory_ms, kernel.limit_ms) for kernel in group]
        ms, compute_ms, memory_ms, limit_ms = map(sum, zip(*times, strict=True))
        return f"{ms:,.3f}", f"{compute_ms:,.3f}", f"{memory_ms:,.3f}", f"{limit_ms / ms:.0%}" if ms else ""

    heads = "ms", "compute ms", "memory ms", "of the limit"
    rows = [(kernel.layer, kernel.kernel, *figures([kernel])) for kernel in kernels]
    say_table([("layer", "kernel", *heads), *rows], left_columns=2)
    say()
    groups: defaultdict[str, list[KernelTime]] = defaultdict(list)
    for kernel in kernels:
        groups[kernel.kernel].append(kernel)
    by_time = sorted(groups.items(), key=lambda item: -sum(kernel.ms for kernel in item[1]))
    rows = [(name, str(len(group)), *figures(group)) for name, group in (*by_time, ("all", kernels))]
    say_table([("kernel", "launches", *heads), *rows], left_columns=1)
    say()
    say(f"limits measured here: {limits.flops_per_s / 1e9:,.0f} GFLOP/s and {limits.bytes_per_s / 1e9:,.0f} GB/s")


@app.command()
def allreduce(
    ranks: options.Ranks = None,
    device: options.Device = DeviceName.AUTO,
    max_mb: Annotated[int, typer.Option(min=1, max=1024, help="The largest size, in MiB.")] = 32,
    no_nccl: options.NoNccl = False,
    as_json: options.Json = False,
) -> None:
    """Time the allreduce by size, in each of `reduce`'s formats. `summary --allreduce` reads the JSON."""
    sizes = sorted({max_mb << 20 >> shift for shift in range(0, 10, 2)} | {_LATENCY_BYTES})
    with join_job(ranks, stall_limit_s=DEFAULT_LIMIT_S) as job:
        beat = job.stall_limit.beat
        beat(math.inf)
        if job.comm.size == 1:
            raise InputError("bench allreduce needs two ranks or more: give -n, or start it with mpirun or srun")
        backend = job.open_backend(device, "auto")
        hosts = len(set(job.comm.allgather(job.host)))
        with open_reducer(job.comm, backend, beat, no_nccl=no_nccl) as reducer:
            beat(math.inf)
            modes = time_allreduce(job.comm, backend, reducer, sizes)
    if not job.is_first:
        return
    route = reducer.description
    if as_json:
        times = AllreduceTimes(ranks=job.comm.size, hosts=hosts, device=backend.description, route=route, modes=modes)
        options.print_json(times.model_dump())
        return
    say(f"{job.comm.size} ranks on {counted(hosts, 'host')}, through {route}, from {backend.description}")
    rows = [
        (mode, f"{sample.bytes:,}", f"{sample.ms:,.3f}", f"{sample.gb_per_s:,.3f}")
        for mode, samples in modes.items()
        for sample in samples
    ]
    say_table([("reduce", "bytes", "ms", "GB/s"), *rows], left_columns=1)


@app.command()
def loader(
    path: options.DataArgument,
    recipe: Annotated[
        str | None, typer.Option("--recipe", metavar="RECIPE", help="Take its crop and augmentation, not the default.")
    ] = None,
    device: Annotated[
        str, options.device_option("With cuda, leave out what a GPU would do. That needs no GPU.")
    ] = DeviceName.AUTO,
    workers: Annotated[int, typer.Option(min=0, help="Loader processes; 0 decodes in this one.")] = 1,
    image_size: Annotated[
        int | None, typer.Option(min=1, max=MAX_IMAGE_SIZE, help="By default the recipe's, or 224.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=4096, help="Images in a micro-batch.")] = 32,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time it.")] = _TARGET_S,
    as_json: options.Json = False,
) -> None:
    """Time the host's share of loading training images. No decoded image is cached."""
    name = device_name(device)
    on_gpu = gpu_for(name) is not None if name == DeviceName.AUTO else name != DeviceName.CPU
    if recipe:
        blueprint = load_blueprint(recipe, _at_size(image_size))
        blueprint.check(RecipeUse.STEP)
        settings = blueprint.recipe
    else:
        settings = Recipe(model="", image_size=image_size) if image_size else Recipe(model="")
    custom, split = custom_function(settings.augment.custom, {}), open_images(path)
    timed = time_loader(
        split, settings.training_crop, custom, batch=batch, workers=workers, seconds=seconds, gpu_transforms=on_gpu
    )
    if as_json:
        options.print_json(timed._asdict() | {"workers": workers})
        return
    processes = counted(workers, "loader process", "loader processes")
    say(f"{split.source}, as {split.form}: {len(split):,} images, cropped to {settings.training_sides}")
    if timed.gpu_transforms:
        sent = f"{timed.bytes_per_image:,} bytes an image"
        work = "apply the effects after your function" if custom else "resize and augment"
        say(f"the host's share only: a GPU would {work}, and be sent {sent}. No GPU was timed")
    elif on_gpu:
        say("this augmentation has no GPU kernels, so the host's share is all of the work")
    say(f"{timed.images_per_s:,.1f} images/s with {processes}, over {timed.images:,} images")


def _at_size(image_size: int | None) -> list[str]:
    return [f"image_size={image_size}", "val_resize=null", "val_size=null"] if image_size else []
