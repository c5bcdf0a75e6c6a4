"""kilonet bench."""

import math
import time
from typing import Annotated

import numpy as np
import typer

from kilonet.backends.selection import DeviceName, open_backend
from kilonet.formats.opening import IMAGENET_CLASSES
from kilonet.models.lookup import load_blueprint
from kilonet.replica import Replica
from kilonet_workers.cli import options
from kilonet_workers.exit_status import FAILED
from kilonet_workers.terminal import complain, say

app = typer.Typer(no_args_is_help=True, help="Time the parts of training.", rich_markup_mode=None)

_MIN_STEPS = 3
_TARGET_S = 5.0
# Low enough that no network diverges on random images: arithmetic on NaN runs at another speed.
_RATE = 1e-4


@app.command()
def step(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's or recipe's name, or its file.")],
    overrides: options.Overrides = None,
    batch: Annotated[int, typer.Option(min=1, help="Images in the one micro-batch.")] = 32,
    image_size: Annotated[int | None, typer.Option(min=1, help="By default the recipe's, or 224.")] = None,
    device: options.Device = DeviceName.AUTO,
    threads: options.Threads = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Timed updates; by default about five seconds' worth.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time forward, backward and update on random images, with 1,000 classes and no loader."""
    size = [f"image_size={image_size}", "val_resize=null"] if image_size else []
    blueprint = load_blueprint(model, [f"batch={batch}", f"micro_batch={batch}", *size, *(overrides or ())])
    recipe, network = blueprint.recipe, blueprint.network(IMAGENET_CLASSES)
    backend = open_backend(device, recipe.precision, threads=threads)
    replica = Replica(network, recipe, backend)
    replica.prepare(recipe.micro_batch, recipe.batch)
    replica.load(network.initial_weights(recipe.seed))
    generator = np.random.default_rng(recipe.seed)
    images = generator.integers(0, 256, (recipe.micro_batch, recipe.image_size, recipe.image_size, 3), np.uint8)
    labels = generator.integers(0, IMAGENET_CLASSES, recipe.micro_batch)
    keys = np.arange(recipe.micro_batch, dtype=np.uint64)

    def seconds_for(updates: int) -> float:
        start = time.perf_counter()
        for _ in range(updates):
            for _ in range(recipe.micro_batches):
                replica.accumulate(images, labels, keys, recipe.batch)
            replica.update(_RATE, recipe.micro_batches)
        backend.synchronize()
        return time.perf_counter() - start

    seconds_for(1)  # compiles, and touches the memory
    warm_s = seconds_for(1)
    steps = steps or max(math.ceil(_TARGET_S / warm_s), _MIN_STEPS)
    step_s = seconds_for(steps) / steps
    if replica.totals().updates_since_divergence:
        complain(f"{network.source}: the loss or a gradient was not finite, so the timing is void")
        raise typer.Exit(FAILED)
    rate = recipe.batch / step_s
    if as_json:
        options.print_json(
            {"images_per_s": rate, "step_ms": 1e3 * step_s, "steps": steps, "device": backend.description}
        )
    else:
        say(f"{network.source}, batch {recipe.batch} at {recipe.image_size} px, on {backend.description}")
        say(f"{rate:,.1f} images/s, {1e3 * step_s:,.1f} ms a step, over {steps} steps")
