"""timm's config.json, and which of our architectures a file of timm's or torchvision's tensors holds."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from kilonet.models.lookup import load_blueprint
from kilonet.models.resnet import RESNETS
from kilonet.network import classifier_index
from kilonet.text import read_limited

CONFIG, WEIGHTS = "config.json", "model.safetensors"
ARCHITECTURES = (*RESNETS, "vgg16", "alexnet")

_MAX_CONFIG_BYTES = 64 << 20
# timm's VGG has convolutions where torchvision's has connected layers. The values lie in the same order.
_VGG_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
_HARMLESS_ARGUMENTS = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")


class _Images(BaseModel):
    input_size: tuple[int, int, int] = (3, 224, 224)
    interpolation: str = "bicubic"
    crop_pct: Annotated[float, Field(gt=0.01, le=1)] = 0.875
    crop_mode: str = "center"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


class Config(_Images):
    """Early files have the keys of `pretrained_cfg` at the top."""

    architecture: str | None = None
    architectures: list[str] | None = None  # as the transformers library has it
    pretrained_cfg: _Images | None = None
    global_pool: str = "avg"
    model_args: dict[str, Any] = {}
    label_names: list[str] | dict[int, str] = []
    label_descriptions: dict[str, str] = {}

    @staticmethod
    def read(path: Path, origin: str) -> "Config":
        try:
            return Config.model_validate_json(
                read_limited(path, _MAX_CONFIG_BYTES, CONFIG).removeprefix(b"\xef\xbb\xbf")
            )
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{origin}: {': '.join((CONFIG, *map(str, first['loc'][:2]), first['msg']))}") from None

    def check(self, origin: str) -> None:
        check_architecture(self.architecture or ", ".join(self.architectures or ["not named"]), origin)
        images = self.pretrained_cfg or self
        channels, height, width = images.input_size
        for key, value in self.model_args.items():
            if key not in _HARMLESS_ARGUMENTS and (key, value) not in (("in_chans", 3), ("global_pool", "avg")):
                raise InputError(f"{origin}: changes {self.architecture} by {key}, which kilonet cannot follow")
        if (channels, width, images.crop_mode, self.global_pool) != (3, height, "center", "avg"):
            raise InputError(f"{origin}: kilonet takes timm's models with square RGB centre crops and average pooling")

    def recipe_keys(self) -> dict[str, Any]:
        images = self.pretrained_cfg or self
        sides = {"image_size": images.input_size[1], "val_resize": math.floor(images.input_size[1] / images.crop_pct)}
        return sides | {"interpolation": images.interpolation, "mean": images.mean, "std": images.std}

    def class_names(self, classes: int, origin: str) -> tuple[str, ...]:
        """Empty if it gives none."""
        given = self.label_names if isinstance(self.label_names, dict) else dict(enumerate(self.label_names))
        if given and (max(given) >= classes or (isinstance(self.label_names, list) and len(given) < classes)):
            raise InputError(f"{origin}: {CONFIG} names {max(given) + 1} classes, but the weights have {classes}")
        return tuple(given.get(index, str(index)) for index in range(classes)) if given else ()


def check_architecture(name: str, origin: str) -> None:
    if name not in ARCHITECTURES:
        raise InputError(
            f"{origin}: its architecture is {name}, which kilonet lacks; it has {', '.join(ARCHITECTURES)}"
        )


def with_our_names(tensors: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """Also without the prefix that DistributedDataParallel and torch.compile leave."""
    renamed = {}
    for name, values in tensors.items():
        layer, dot, part = name.removeprefix("module.").removeprefix("_orig_mod.").rpartition(".")
        if layer in _VGG_NAMES and "pre_logits.fc1.weight" in tensors:
            layer, values = _VGG_NAMES[layer], values.reshape(len(values), -1) if values.ndim == 4 else values
        renamed[layer + dot + part] = values
    return renamed


def recognise(tensors: Mapping[str, HostArray]) -> tuple[str, int] | None:
    """The architecture that has just these tensors but for its classifier's, and its classes: 0 if it has none."""
    if not tensors.keys() & {"conv1.weight", "features.0.weight"}:
        return None
    for architecture in ARCHITECTURES:
        network = load_blueprint(architecture).network()
        weight, bias = network.parameters_from(classifier_index(network.layers) or 0)
        wanted = {name: own.file_shape for name, own in network.parameters.items() if name not in (weight, bias)}
        if wanted == {name: values.shape for name, values in tensors.items() if name not in (weight, bias)}:
            return architecture, len(tensors[weight]) if weight in tensors and tensors[weight].ndim else 0
    return None
