"""Prints what the compiler makes of a model's GEMM kernels for an H100. It needs NVRTC and nvdisasm, but no GPU.

    python benchmarks/kernel_counts.py [RECIPE [KEY=VALUE ...]] [--wgmma]

These are counts of instructions in the SASS, and not timings. `loop` is one pass of the main loop. `per HMMA` divides
that by the 16 x 8 x 16 products that a warp makes in it, which on a wgmma tile are not instructions of their own.
`epilogue` is all that follows the loop, with its own loop counted once for each trip, and both sides of every branch.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import files
from typing import NamedTuple

from kilonet.backends.cuda.gpu.compiler import compile_cubin
from kilonet.backends.cuda.launchers import bitwise_identical_tiles, launches_for
from kilonet.backends.cuda.launchers.gemm import Convolution, geometry_of
from kilonet.backends.cuda.launchers.overlap import members
from kilonet.backends.cuda.launchers.tiles import DeviceProperties, TensorCoreTile
from kilonet.backends.cuda.sources import Module
from kilonet.backends.cuda.target import cuda_target
from kilonet.graph import ops
from kilonet.graph.tensor import round_up
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts

H100 = DeviceProperties(multiprocessors=132, shared_bytes=228 << 10, max_block_shared_bytes=227 << 10, has_wgmma=True)
REGISTERS_PER_SM, WARP = 1 << 16, 32
# A thread's share of one trip of the epilogue's loop, as in result_tile.cuh.
TRIP_VALUES = 4 * 8


class Gemm(NamedTuple):
    """One GEMM of a step, and the kernel that runs it."""

    module: Module
    tile: TensorCoreTile
    is_pointwise: bool
    k: int


class Counts(NamedTuple):
    registers: int
    spilled_bytes: int
    warps_per_sm: int
    loop: list[str]
    per_hmma: float
    epilogue: int


def gemms_of(recipe: str, keys: Sequence[str] = (), *, wgmma: bool = False) -> Iterator[Gemm]:
    """The GEMMs of a bf16 step, by default at micro-batch 256, on their default tiles or else on wgmma's."""
    blueprint, target = load_blueprint(recipe, ["batch=256", "micro_batch=256", *keys]), cuda_target("bf16")
    plan = StepCosts(blueprint.network(1000), blueprint.recipe, target).plan
    for op in (member for group in plan.ops for member in members(group) if isinstance(member, Convolution)):
        if not (tiles := bitwise_identical_tiles(op, target.storage, H100)):
            continue
        tile = next((tile for tile in tiles if tile.wgmma), tiles[0]) if wgmma else tiles[0]
        [launch] = (launch for launch in launches_for(op, target.storage, {op: tile}) if launch.flops)
        g = geometry_of(op, target.storage)
        taps = g.kernel_rows * g.kernel_columns
        k = {ops.Conv: g.patch_size, ops.ConvBackwardInput: taps * g.group_filters}.get(type(op), g.pixels)
        yield Gemm(launch.module, tile, taps == 1, k)


def disassemble(cubin: bytes) -> tuple[list[str], list[range]]:
    """Returns a kernel's instructions up to its last EXIT, which leaves out its subroutines, and its loops."""
    nvdisasm = next(file.locate() for file in files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout
    code, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(.*;)", text, re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        if (branch := re.search(r"BRA.*`\((\S+)\)", instruction)) and branch[1] in labels:
            loops.append(range(labels[branch[1]], len(code)))
    return code[: 1 + max(index for index, line in enumerate(code) if "EXIT" in line)], loops


@cache
def counts_of(module: Module, tile: TensorCoreTile) -> Counts:
    cubin, log = compile_cubin(module, 90)
    code, loops = disassemble(cubin)

    def loops_with(pattern: str) -> list[range]:
        return [loop for loop in loops if re.search(pattern, "".join(code[loop.start : loop.stop]))]

    main = loops_with("HG?MMA")[0]
    storing = max((loop for loop in loops_with("STG") if loop.start >= main.stop), key=len, default=range(0))
    trips = tile.rows * tile.columns // (TRIP_VALUES * tile.threads)
    products = tile.rows * tile.columns * tile.k // (16 * 8 * 16) // (tile.threads // WARP)
    registers, spilled_bytes = (int(re.findall(rf"(\d+) {what}", log)[0]) for what in ("registers", "bytes stack"))
    blocks = min(H100.blocks_that_fit(tile), REGISTERS_PER_SM // (round_up(registers, 8) * tile.threads))
    return Counts(
        registers=registers,
        spilled_bytes=spilled_bytes,
        warps_per_sm=blocks * tile.threads // WARP,
        loop=code[main.start : main.stop],
        per_hmma=len(main) / products,
        epilogue=len(code) - main.stop + (trips - 1) * len(storing),
    )


def describe(module: Module) -> str:
    switches = ("DENSE", "PROLOGUE", "BIAS", "WITH_SAVED", "WITH_SIGNS", "WITH_SHORTCUT", "FUSED_OUTPUTS")
    on = (
        name.removeprefix("WITH_").split("_")[0].lower() for name, value in module.defines if value and name in switches
    )
    return " ".join([module.file.removesuffix(".cu"), *on])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="resnet50")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--wgmma", action="store_true", help="take the wgmma tiles, which the tuner usually picks")
    options = parser.parse_args()
    launches = Counter(gemm[:2] for gemm in gemms_of(options.recipe, options.keys, wgmma=options.wgmma))
    print("| Kernel | Tile | Launches | Registers | Spilled bytes | Warps per SM | Loop | Per HMMA | Epilogue |")
    print("|---" * 9 + "|")
    for module, tile in sorted(launches, key=lambda kernel: (describe(kernel[0]), -launches[kernel])):
        counts = counts_of(module, tile)
        # What follows a weight gradient's loop includes its guest, which other blocks run.
        epilogue = "" if module.file == "conv_backward_weights.cu" else counts.epilogue
        kernel = describe(module), f"{tile.rows} x {tile.columns}{' wgmma' * tile.wgmma}", launches[module, tile]
        occupancy = counts.registers, counts.spilled_bytes, counts.warps_per_sm
        row = *kernel, *occupancy, len(counts.loop), f"{counts.per_hmma:.2f}", epilogue
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
