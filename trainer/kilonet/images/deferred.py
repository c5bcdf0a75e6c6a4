"""The host's share of a crop whose transforms run on a GPU: decoding, the random choices, and their descriptors."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilonet.graph.tensor import HostArray, round_up
from kilonet.images.decoding import PILLOW_VERSION
from kilonet.images.effects import Colour, Draws, Effects, affine_matrix, noise_quantiles
from kilonet.images.regions import Region
from kilonet.images.transforms import Crop, CropWithEffects, RowWriter, SquareCrop

# A region goes to the GPU if it has at most this many pixels for each of the result's, and shrinks by at most this
# factor along each axis. The first bounds the buffers, and the second the filter's taps.
MAX_AREA, MAX_SCALE = 4, 4


class Kind(IntEnum):
    """What an effect does, as in effects.cu."""

    BRIGHTNESS = 0
    CONTRAST = auto()
    COLOUR = auto()
    SHARPNESS = auto()
    HUE = auto()
    POSTERIZE = auto()
    SOLARIZE = auto()
    SOLARIZE_ADD = auto()
    INVERT = auto()
    AUTOCONTRAST = auto()
    EQUALIZE = auto()
    LIGHTING = auto()
    AFFINE = auto()
    ERASE = auto()
    NOISE = auto()


# The structs of images.cuh.
_SPAN = np.dtype([("start", "f4"), ("end", "f4"), *((name, "i4") for name in ("resized", "first", "length", "window"))])
REGION = np.dtype(
    [
        ("offset", "u4"),
        *((name, "i4") for name in ("window_width", "window_height", "effects")),
        ("columns", _SPAN),
        ("rows", _SPAN),
        *((name, "i4") for name in ("is_bicubic", "is_vertical_first", "mirrors_x", "mirrors_y", "swaps")),
    ]
)
_VALUES = 6
EFFECT = np.dtype([("kind", "i4"), ("fill", "u4"), ("key", "u8"), ("values", "f8", _VALUES)])


class Layout(NamedTuple):
    """The byte at which each array starts in a collated micro-batch, whose regions come first."""

    effects: int
    quantiles: int
    pixels: int
    end: int  # if every window is as large as it may be


@dataclass(frozen=True)
class DeferredCrop(RowWriter):
    """Stands in for a crop in the loader. A row holds the pixels that the crop reads, and what to do with them."""

    crop: SquareCrop
    effects: Effects | None = None

    @staticmethod
    def of(crop: Crop) -> "DeferredCrop | None":
        """Returns None for a crop that has no kernels, such as Darknet's."""
        plain, effects = (crop.crop, crop.effects) if isinstance(crop, CropWithEffects) else (crop, None)
        return DeferredCrop(plain, effects) if isinstance(plain, SquareCrop) else None

    @cached_property
    def row_dtype(self) -> np.dtype[Any]:
        fields = [("region", REGION), ("effects", EFFECT, (self.max_effects,)), ("pixels", "u4", (self._max_pixels,))]
        return np.dtype(fields, align=True)

    @property
    def max_effects(self) -> int:
        return self.effects.max_count if self.effects else 0

    def write_row(self, rows: HostArray, row: int, encoded: bytes, name: str, key: int) -> None:
        draws = self.effects.draw(key, self.crop.size, self.crop.size) if self.effects else Draws()
        self.write_region(rows, row, self.crop.region_of_file(encoded, name, key), draws)

    def clear_row(self, rows: HostArray, row: int) -> None:
        self.write_region(rows, row, Region.whole(np.zeros(self.crop.shape, np.uint8)), Draws())

    def write_region(self, rows: HostArray, row: int, region: Region, draws: Draws) -> None:
        """Describes that work in a row. Pillow resizes a region that is too large, and the GPU does the rest."""
        across, down = region.window()
        if len(across) * len(down) > self._max_pixels or max(region.columns.scale, region.rows.scale) > MAX_SCALE:
            region = Region.whole(region.resized())
            across, down = region.window()
        region.copy_window(across, down, rows["pixels"][row])
        effects, turn = self._described(draws), region.orientation
        for index, effect in enumerate(effects):
            rows["effects"][row, index] = effect
        rows["region"][row] = (
            *(0, len(across), len(down), len(effects)),
            (*region.columns, region.picture.width, across.start),
            (*region.rows, region.picture.height, down.start),
            *(region.bicubic, region.is_vertical_first, turn.mirrors_x, turn.mirrors_y, turn.swaps),
        )

    def layout(self, count: int) -> Layout:
        effects = round_up(count * REGION.itemsize, 16)
        quantiles = effects + count * self.max_effects * EFFECT.itemsize
        pixels = quantiles + self._quantiles.size
        return Layout(effects, quantiles, pixels, pixels + 4 * count * self._max_pixels)

    def collate(self, rows: HostArray, target: NDArray[np.uint8]) -> int:
        """Packs the rows into a flat array without gaps, ready for one copy to the GPU. Returns the bytes used."""
        layout = self.layout(len(rows))
        regions, pixels = target[: len(rows) * REGION.itemsize].view(REGION), target[layout.pixels : layout.end]
        regions[:] = rows["region"]
        target[layout.effects : layout.quantiles].view(EFFECT)[:] = rows["effects"].ravel()
        target[layout.quantiles : layout.pixels] = self._quantiles
        areas = regions["window_width"].astype(np.int64) * regions["window_height"]
        regions["offset"] = areas.cumsum() - areas
        for window, offset, area in zip(rows["pixels"], regions["offset"].tolist(), areas.tolist(), strict=True):
            pixels.view(np.uint32)[offset : offset + area] = window[:area]
        return layout.pixels + 4 * int(areas.sum())

    @property
    def _max_pixels(self) -> int:
        return MAX_AREA * self.crop.size**2

    @property
    def _quantiles(self) -> NDArray[np.uint8]:
        noise = self.effects.noise if self.effects else None
        return noise_quantiles(noise).ravel() if noise else np.zeros(0, np.uint8)

    def _described(self, draws: Draws) -> list[tuple[Any, ...]]:
        described = []
        for name, amount, fill in draws.steps:
            if matrix := affine_matrix(name, amount, self.crop.size, self.crop.size):
                described.append(_effect(Kind.AFFINE, *matrix, fill=fill))
            elif name != "identity":
                described.append(_effect(Kind[name.upper()], amount, PILLOW_VERSION < (13, 1)))
        if draws.shifts:
            described.append(_effect(Kind.LIGHTING, *draws.shifts))
        if erased := draws.erased:
            kind = Kind.ERASE if erased.noise_key is None else Kind.NOISE
            box = erased.columns.start, erased.rows.start, erased.columns.stop, erased.rows.stop
            described.append(_effect(kind, *box, fill=erased.fill, key=erased.noise_key or 0))
        return described


def deferrable(crops: Iterable[Crop]) -> list[DeferredCrop]:
    """The stand-ins for those of the crops that have kernels."""
    return [deferred for crop in crops if (deferred := DeferredCrop.of(crop))]


def _effect(kind: Kind, *values: float, fill: Colour = (0, 0, 0), key: int = 0) -> tuple[Any, ...]:
    return kind, int.from_bytes(fill, "little"), key, values + (0,) * (_VALUES - len(values))
