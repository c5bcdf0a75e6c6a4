"""Launches resize.cu and effects.cu. They run before the step and belong to no op, so they get arrays, not tensors."""

from typing import NamedTuple

import numpy as np

from kilonet.backends.cuda.launch import Argument, DeviceArray, Launch
from kilonet.backends.cuda.launchers.base import BLOCK, WARP
from kilonet.backends.cuda.sources import Module
from kilonet.graph.tensor import ceil_div
from kilonet.images.deferred import EFFECT, MAX_SCALE, REGION, DeferredCrop
from kilonet.images.effects import NOISE_LEVELS

# The bicubic filter reaches two pixels to each side, and widens as the image shrinks.
_MAX_TAPS = 4 * MAX_SCALE + 1
_LEVELS = 256
_BYTE = np.dtype(np.uint8)

RESIZE = Module.of("resize.cu", {"OPERAND": "float", "MAX_TAPS": _MAX_TAPS})
EFFECTS = Module.of("effects.cu", {"OPERAND": "float", "NOISE_LEVELS": NOISE_LEVELS})


class ImageMemory(NamedTuple):
    """The flat uint8 arrays that the image kernels work in."""

    collated: DeviceArray
    tables: DeviceArray  # the filters of the resize, and later each effect's levels
    images: DeviceArray  # which hold the result
    spare: DeviceArray


def memory_sizes(crop: DeferredCrop, count: int) -> tuple[int, int, int, int]:
    """The bytes that each array of ImageMemory needs, for `count` images."""
    size = crop.crop.size
    tables, images = count * max(2 * (2 + _MAX_TAPS) * size * 4, 3 * _LEVELS), count * size * size * 3
    return crop.layout(count).end, tables, images, images if crop.max_effects else 1


def image_launches(crop: DeferredCrop, count: int, memory: ImageMemory) -> list[tuple[Launch, Launch]]:
    """Pairs of launches, on tables and then on pixels: one to resize, and one for each place in a list of effects."""
    layout, size = crop.layout(count), crop.crop.size

    def part(start: int, end: int, dtype: np.dtype[np.generic]) -> DeviceArray:
        return memory.collated.view(start, ((end - start) // dtype.itemsize,), dtype)

    def on_pixels(module: Module, kernel: str, *arguments: Argument) -> Launch:
        return Launch(module, kernel, (ceil_div(size * size, BLOCK), count, 1), BLOCK, 0, arguments)

    regions, images = part(0, count * REGION.itemsize, REGION), (memory.images, memory.spare, size)
    filters = memory.tables.view(0, (memory.tables.nbytes // 4,), np.dtype(np.int32))
    pixels = part(layout.pixels, layout.end, np.dtype(np.uint32))
    pairs = [
        (
            Launch(RESIZE, "resize_filters", (ceil_div(size, BLOCK), count, 2), BLOCK, 0, (regions, filters, size)),
            on_pixels(RESIZE, "resize_images", regions, pixels, filters, images),
        )
    ]
    effects, quantiles = part(layout.effects, layout.quantiles, EFFECT), part(layout.quantiles, layout.pixels, _BYTE)
    is_bicubic, counter_bytes = int(bool(crop.effects and crop.effects.bicubic)), (WARP + 1) * _LEVELS * 4
    for index in range(crop.max_effects):
        arguments = (regions, effects, crop.max_effects, index), images, memory.tables
        tables = Launch(EFFECTS, "level_tables", (3, count, 1), WARP, counter_bytes, arguments)
        pairs.append((tables, on_pixels(EFFECTS, "apply_effects", *arguments, quantiles, is_bicubic)))
    return pairs
