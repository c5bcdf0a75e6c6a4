"""The user's own augmentation, which comes between a training crop and its effects."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kilonet.errors import InputError
from kilonet.graph.rng import splitmix
from kilonet.images.preprocessing import ImageShape
from kilonet.images.regions import Region
from kilonet.images.transforms import CropWithEffects, SquareCrop, TrainingCrop
from kilonet.user_code import UserFunction

# From an image's H,W,C pixels, its name and its rng key to new pixels of that shape.
Transform = Callable[[NDArray[np.uint8], str, int], NDArray[np.uint8]]


class CustomAugmentation:
    """The user's function(image, rng) as a Transform. Any fault in it is an InputError, and never a BadImageError."""

    def __init__(self, function: UserFunction) -> None:
        self._function, self._call = function, function.load()
        with function.blamed():
            try:
                inspect.signature(self._call).bind("image", "rng")
            except TypeError:
                raise InputError("should be a function that takes (image, rng) and returns the image") from None
            except ValueError:
                pass  # a compiled function need not have a signature

    def __call__(self, pixels: NDArray[np.uint8], name: str, key: int) -> NDArray[np.uint8]:
        # A copy, as Pillow would lend out a grey image's array as read-only.
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).copy()
        mode, size = image.mode, image.size
        # The crop has used the random numbers of `key` itself, and the effects those of its number 2**32.
        own_seed, global_seed = splitmix(key, 2**32 + 1), splitmix(key, 2**32 + 2)
        try:
            with _global_generators_seeded(global_seed), self._function.blamed():
                result = self._call(image, np.random.Generator(np.random.PCG64(own_seed)))
                return np.asarray(_checked(result, mode, size)).reshape(pixels.shape)
        except InputError as error:
            raise InputError(f"{error} (while augmenting {name})") from None


def _checked(result: object, mode: str, size: tuple[int, int]) -> Image.Image:
    if not isinstance(result, Image.Image):
        found = "nothing" if result is None else f"a {type(result).__name__}"
        hint = "; Image.fromarray makes one from an array of uint8" if isinstance(result, np.ndarray) else ""
        raise InputError(f"should return a Pillow image, but returned {found}{hint}")
    if result.mode != mode:
        raise InputError(f"should return an image of mode {mode}, not {result.mode}; end with .convert('{mode}')")
    if result.size != size:
        raise InputError(
            f"should keep the image's size of {size[0]} x {size[1]}, but returned {result.width} x {result.height}; "
            "end with .resize(image.size)"
        )
    return result


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    """Seeds the generators that libraries draw from, and restores them, as this may be the user's own process."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        # Not the same two words, from which both would make the same Mersenne Twister.
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class _TransformedCrop(TrainingCrop):
    crop: TrainingCrop
    transform: Transform

    @property
    def shape(self) -> ImageShape:
        return self.crop.shape

    def of_file(self, encoded: bytes, name: str, key: int) -> NDArray[np.uint8]:
        return self.transform(self.crop.of_file(encoded, name, key), name, key)


@dataclass(frozen=True)
class _TransformedSquareCrop(_TransformedCrop, SquareCrop):
    """The host crops and transforms, and leaves a GPU only the effects."""

    size: int

    def region_of_file(self, encoded: bytes, name: str, key: int) -> Region:
        return Region.whole(self.of_file(encoded, name, key))


def with_transform(crop: TrainingCrop, transform: Transform) -> TrainingCrop:
    """The crop with `transform` before its effects."""
    if isinstance(crop, CropWithEffects):
        return replace(crop, crop=with_transform(crop.crop, transform))
    if isinstance(crop, SquareCrop):
        return _TransformedSquareCrop(crop, transform, crop.size)
    return _TransformedCrop(crop, transform)
