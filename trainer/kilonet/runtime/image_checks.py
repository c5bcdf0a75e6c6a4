"""The self-test's comparison of the image kernels with Pillow: each kind of resize, and each effect by itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kilonet.backends.base import Backend, as_host_array
from kilonet.images.deferred import DeferredCrop
from kilonet.images.effects import RAND_OPERATIONS, Draws, Effects, Erased, Noise, rand_amount
from kilonet.images.orientation import AS_STORED
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from kilonet.images.regions import Region, Span
from kilonet.images.transforms import CentreCrop

# More pixels than a block has threads, and enough for equalize to act.
_SIZE = 20
_FILL = (124, 116, 104)


def image_errors(backend: Backend[Any]) -> Iterator[tuple[str, int]]:
    """Yields the name of each transform, and the most that a byte differs from Pillow's."""
    noise = Noise(IMAGENET_MEAN, IMAGENET_STD)
    for bicubic in (False, True):
        effects, cases = Effects(_FILL, bicubic, erase=1, noise=noise), _cases(bicubic)
        crop = DeferredCrop(CentreCrop(_SIZE, _SIZE, bicubic), effects)
        rows = np.zeros(len(cases), crop.row_dtype)
        for row, (region, draws) in enumerate(cases.values()):
            crop.write_region(rows, row, region, draws)
        pipeline = backend.image_pipeline(len(rows), [crop])
        assert pipeline
        images = as_host_array(pipeline(crop, rows))
        for (name, (region, draws)), found in zip(cases.items(), images, strict=True):
            error = abs(found.astype(int) - effects.apply(region.resized(), draws)).max()
            yield f"{name} of {'bicubic' if bicubic else 'bilinear'} images", int(error)


def _cases(bicubic: bool) -> dict[str, tuple[Region, Draws]]:
    pixels = np.random.default_rng(0).integers(40, 216, (2 * _SIZE, 2 * _SIZE, 3), np.uint8)
    large = Region.whole(pixels)._replace(size=_SIZE, bicubic=bicubic)
    resizes = {
        "shrinking": large._replace(columns=Span(1.5, 38, _SIZE), rows=Span(0, 40, 27, 3)),
        "enlarging": large._replace(
            columns=Span(9, 16, _SIZE), rows=Span(25, 40, _SIZE), orientation=AS_STORED.flipped()
        ),
    }
    amounts = {name: rand_amount(name, 6, 1, (_SIZE, _SIZE)) for name in RAND_OPERATIONS} | {"hue": -0.2}
    draws = {name: Draws(((name, amount, _FILL),)) for name, amount in amounts.items()} | {
        "lighting": Draws(shifts=(60, -60, 3)),
        "erasing": Draws(erased=Erased(slice(2, 9), slice(5, 17), _FILL)),
        "noise": Draws(erased=Erased(slice(2, 9), slice(5, 17), _FILL, noise_key=2**63 + 1)),
    }
    whole = Region.whole(pixels[:_SIZE, :_SIZE])
    return {name: (region, Draws()) for name, region in resizes.items()} | {
        name: (whole, drawn) for name, drawn in draws.items()
    }
