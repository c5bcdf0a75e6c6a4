"""How a model's images are prepared. It is stored with the weights, and needs neither Pillow nor pydantic."""

from dataclasses import dataclass

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize` (bilinear), cut the central square, and normalise values in [0, 1]."""

    image_size: int
    resize: int
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD

    def scale_and_shift(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The normalisation as byte * scale + shift."""
        scale = tuple(1 / (255 * std) for std in self.std)
        shift = tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))
        return scale, shift
