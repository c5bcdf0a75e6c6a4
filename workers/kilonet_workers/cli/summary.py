"""kilonet summary."""

import math
from pathlib import Path
from typing import Annotated

import typer

from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.backends.cuda.target import cuda_target
from kilonet.backends.selection import DeviceName
from kilonet.backends.target import cpu_dtype, cpu_target
from kilonet.errors import InputError, RecipeUse
from kilonet.formats.criteria import network_for_costs
from kilonet.formats.files import MAX_CLASSES
from kilonet.graph.ops import NO_ACTIVATION
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import OpCosts, StepCosts
from kilonet_workers.bench.allreduce import AllreduceTimes, Mode
from kilonet_workers.bench.scaling import PREDICTED_RANKS, Prediction, predict
from kilonet_workers.cli import options
from kilonet_workers.cli.terminal import complain, say, say_table


def summary(
    recipe: options.RecipeArgument,
    overrides: options.Overrides = None,
    device: options.Device = DeviceName.AUTO,
    classes: Annotated[
        int | None, typer.Option(min=2, max=MAX_CLASSES, help="By default a cfg's own, or 1,000.")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", min=1, metavar="RANKS", help="By default one for each micro-batch.")
    ] = None,
    allreduce: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `bench allreduce --json` printed, to predict scaling.")
    ] = None,
    step_ms: Annotated[float | None, typer.Option(help="What `bench step` gave for one micro-batch.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show a network's layers, and what each op of its plan computes, moves and holds. Needs no GPU."""
    blueprint = load_blueprint(recipe, overrides or ())
    blueprint.check(RecipeUse.STEP)
    settings, network = blueprint.recipe, blueprint.network(classes)
    blueprint.check(RecipeUse.STEP, network)
    for problem in blueprint.problems(network):
        complain(f"train would refuse this: {problem.message}")
    if device == DeviceName.AUTO:
        device = DeviceName.CUDA if find_gpus().gpus else DeviceName.CPU
    target = cpu_target(cpu_dtype(settings.precision)) if device == DeviceName.CPU else cuda_target(settings.precision)
    costs = StepCosts(network_for_costs(network, settings), settings, target, ranks)
    graph, predictions = costs.plan.graph, _predictions(costs, settings.reduce, allreduce, step_ms)
    types, sizes = network.modules(), graph.module_sizes()
    layers = [(name, types[name], [y.nhwc[3], y.nhwc[1], y.nhwc[2]]) for name, y in graph.module_outputs.items()]
    if as_json:
        options.print_json(
            {
                "parameters": network.parameter_count,
                "arena_bytes": costs.plan.arena_bytes,
                "memory_bytes": costs.memory_bytes,
                "flops_per_image": costs.flops_per_image,
                "bytes_moved_per_image": costs.bytes_moved_per_image,
                "ranks": costs.ranks,
                "device": device,
                "layers": [{"name": name, "type": kind, "shape": shape} for name, kind, shape in layers],
                "ops": list(map(_op_as_json, costs.ops)),
                "prediction": [prediction._asdict() for prediction in predictions] or None,
            }
        )
        return
    rows = [(name, kind, " x ".join(map(str, shape)), f"{sizes[name]:,}") for name, kind, shape in layers]
    say_table([("layer", "type", "output", "parameters"), *rows], left_columns=2)
    say()
    say_table([("layer", "op", "MFLOP", "MB moved", "MB of arena"), *map(_op_row, costs.ops)], left_columns=2)
    say()
    say(f"{network.parameter_count:,} parameters with {network.classes:,} classes")
    shape = f"{settings.training_sides}, micro_batch {settings.micro_batch}, batch {settings.batch}"
    shape += " on one rank" if costs.ranks == 1 else f" on {costs.ranks:,} ranks"
    say(f"planned for {device} in {target.storage.operand}, {shape}:")
    moved = f"at least {costs.bytes_moved_per_image / 1e6:,.1f} MB moved"
    say(f"{costs.flops_per_image / 1e9:,.2f} GFLOP and {moved} an image, with its share of its rank's update")
    say(f"an arena of {costs.plan.arena_bytes / 1e6:,.1f} MB, in {costs.memory_bytes / 1e6:,.1f} MB for a rank")
    if predictions:
        say()
        say(f"a prediction, for one micro-batch a rank and {settings.reduce} allreduce, from {allreduce}:")
        rows = [
            (str(p.ranks), f"{p.allreduce_ms:,.1f}", f"{p.exposed_ms:,.1f}", f"{p.efficiency:.0%}") for p in predictions
        ]
        say_table([("ranks", "allreduce ms", "exposed ms", "efficiency"), *rows], left_columns=0)


def _predictions(costs: StepCosts, mode: Mode, allreduce: Path | None, step_ms: float | None) -> list[Prediction]:
    if allreduce is None and step_ms is None:
        return []
    if allreduce is None or step_ms is None or not 0 < step_ms < math.inf:
        raise InputError("a prediction needs --allreduce, from `bench allreduce --json`, and a positive --step-ms")
    measured = AllreduceTimes.read(allreduce)
    if mode not in measured.modes:
        raise InputError(f"{allreduce}: has no times for reduce: {mode}")
    return [predict(costs, mode, step_ms, measured, ranks) for ranks in sorted({measured.ranks, *PREDICTED_RANKS})]


def _op_as_json(op: OpCosts) -> dict[str, object]:
    names = {"layer": op.layer, "op": type(op.op).__name__, "kernels": [cost.kernel for cost in op.kernels]}
    return names | {"flops": op.flops, "bytes_moved": op.bytes_moved, "arena_bytes": op.live_bytes}


def _op_row(op: OpCosts) -> tuple[str, ...]:
    parts = (role for role, part in op.op.parts().items() if part is not NO_ACTIVATION)
    figures = (f"{figure / 1e6:,.1f}" for figure in (op.flops, op.bytes_moved, op.live_bytes))
    return op.layer, " + ".join([type(op.op).__name__, *parts]), *figures
