"""kilonet summary."""

from typing import Annotated

import numpy as np
import typer

from kilonet.backends.cuda.backend import cuda_storage
from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.backends.selection import DeviceName
from kilonet.formats.files import MAX_CLASSES
from kilonet.formats.opening import IMAGENET_CLASSES
from kilonet.graph.plan import make_plan
from kilonet.graph.tensor import host_storage
from kilonet.models.lookup import load_blueprint
from kilonet_workers.cli import options
from kilonet_workers.terminal import say, say_table


def summary(
    recipe: options.RecipeArgument,
    overrides: options.Overrides = None,
    device: options.Device = DeviceName.AUTO,
    classes: Annotated[
        int, typer.Option(min=2, max=MAX_CLASSES, help="As there is no data to count.")
    ] = IMAGENET_CLASSES,
    as_json: options.Json = False,
) -> None:
    """Show a network's layers and planned memory. Needs no GPU."""
    blueprint = load_blueprint(recipe, overrides or ())
    settings, network = blueprint.recipe, blueprint.network(classes)
    if device is DeviceName.AUTO:
        device = DeviceName.CUDA if find_gpus().gpus else DeviceName.CPU
    storage = host_storage(np.float32) if device is DeviceName.CPU else cuda_storage(settings.precision)
    graph = network.trace(settings.micro_batch, training=True)
    plan = make_plan(graph, storage, settings.batch, exact=settings.reduce == "exact")
    bytes_moved_per_image = plan.bytes_moved // settings.micro_batch
    layers = [
        (name, layer.type, [y.shape[3], y.shape[1], y.shape[2]])
        for layer, (name, y) in zip(network.layers, graph.layer_outputs.items(), strict=True)
    ]
    if as_json:
        options.print_json(
            {
                "parameters": network.parameter_count,
                "arena_bytes": plan.arena_bytes,
                "bytes_moved_per_image": bytes_moved_per_image,
                "device": device,
                "layers": [{"name": name, "type": kind, "shape": shape} for name, kind, shape in layers],
            }
        )
        return
    rows = [(name, kind, " x ".join(map(str, shape)), f"{graph.layer_sizes[name]:,}") for name, kind, shape in layers]
    say_table([("layer", "type", "output", "parameters"), *rows], left_columns=2)
    say()
    say(f"{network.parameter_count:,} parameters with {classes:,} classes")
    say(f"planned for {device} in {storage.operand}, {settings.image_size} px, micro_batch {settings.micro_batch}:")
    say(f"an arena of {plan.arena_bytes / 1e6:,.1f} MB, and {bytes_moved_per_image / 1e6:,.1f} MB moved for each image")
