"""Reads timm's config.json, and recognises the architecture of a state_dict from timm or torchvision."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.host.text import read_limited
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from kilonet.models.lookup import MODELS, load_blueprint

CONFIG, WEIGHTS = "config.json", "model.safetensors"
ARCHITECTURES = tuple(MODELS)

_MAX_CONFIG_BYTES = 64 << 20
# timm's VGG has convolutions where torchvision's has connected layers. The values are in the same order.
_VGG_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
_FIRST_TENSORS = ("conv1.weight", "features.0.weight")
_USUAL_HEADS = ("fc", "head", "classifier")
_HARMLESS_ARGUMENTS = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last")


class _PretrainedCfg(BaseModel):
    """The keys of timm's `pretrained_cfg` that kilonet uses."""

    input_size: tuple[int, int, int] = (3, 224, 224)
    interpolation: str = "bicubic"
    crop_pct: Annotated[float, Field(gt=0.01, le=1)] = 0.875
    crop_mode: str = "center"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    label_names: list[str] | dict[int, str] | None = Field(None, validation_alias=AliasChoices("label_names", "labels"))
    label_descriptions: dict[str, str] | None = Field(
        None, validation_alias=AliasChoices("label_descriptions", "display_names")
    )


class Config(_PretrainedCfg):
    """timm's config.json. Early files have the keys of `pretrained_cfg` at the top level."""

    architecture: str | None = None
    architectures: list[str] | None = None  # as the transformers library has it
    pretrained_cfg: _PretrainedCfg | None = None
    global_pool: str = "avg"
    model_args: dict[str, Any] = {}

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
        """Raises InputError if kilonet cannot reproduce the model or its preprocessing."""
        check_architecture(self.architecture or ", ".join(self.architectures or ["not named"]), origin)
        images = self.pretrained_cfg or self
        channels, height, width = images.input_size
        for key, value in self.model_args.items():
            if key not in _HARMLESS_ARGUMENTS and (key, value) not in (("in_chans", 3), ("global_pool", "avg")):
                raise InputError(f"{origin}: changes {self.architecture} by {key}, which kilonet cannot follow")
        if (channels, width, images.crop_mode, self.global_pool) != (3, height, "center", "avg"):
            raise InputError(f"{origin}: kilonet takes timm's models with square RGB centre crops and average pooling")

    def recipe_keys(self) -> dict[str, Any]:
        """The model's preprocessing as recipe keys."""
        images = self.pretrained_cfg or self
        sides = {"image_size": images.input_size[1], "val_resize": math.floor(images.input_size[1] / images.crop_pct)}
        return sides | {"interpolation": images.interpolation, "mean": images.mean, "std": images.std}

    @property
    def descriptions(self) -> dict[str, str]:
        return self.label_descriptions or (self.pretrained_cfg or self).label_descriptions or {}

    def class_names(self, classes: int, origin: str) -> tuple[str, ...]:
        """The class names in order, or an empty tuple if the config gives none."""
        names = self.label_names or (self.pretrained_cfg or self).label_names or []
        given = names if isinstance(names, dict) else dict(enumerate(names))
        if given and (max(given) >= classes or (isinstance(names, list) and len(given) < classes)):
            raise InputError(f"{origin}: {CONFIG} names {max(given) + 1} classes, but the weights have {classes}")
        return tuple(given.get(index, str(index)) for index in range(classes)) if given else ()


def check_architecture(name: str, origin: str) -> None:
    if name not in ARCHITECTURES:
        raise InputError(
            f"{origin}: its architecture is {name}, which kilonet lacks; it has {', '.join(ARCHITECTURES)}"
        )


def without_prefix(tensors: dict[str, HostArray], first: str) -> dict[str, HostArray]:
    """Removes a wrapper's prefix, such as `module.` or `model.`, so that one tensor gets the name `first`."""
    if first in tensors:
        return tensors
    prefix = min((name.removesuffix(first) for name in tensors if name.endswith(f".{first}")), key=len, default="")
    renamed = {name.removeprefix(prefix): values for name, values in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def is_of_head(tensor: str, classifier: str) -> bool:
    """Whether a tensor belongs to the classifier or to what replaced it, such as a Sequential or a wrapper's head."""
    return tensor.startswith(tuple(f"{name}." for name in (classifier, *_USUAL_HEADS)))


def uncompiled(tensors: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """Removes the `_orig_mod.` that torch.compile adds to the names of each module that it wraps."""
    return {name.replace("_orig_mod.", ""): values for name, values in tensors.items()}


def with_our_names(tensors: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """The tensors under torchvision's names and shapes, which kilonet's models use."""
    plain = uncompiled(tensors)
    for first in _FIRST_TENSORS:
        plain = without_prefix(plain, first)
    renamed = {}
    for name, values in plain.items():
        layer, dot, part = name.rpartition(".")
        if layer in _VGG_NAMES and "pre_logits.fc1.weight" in plain:
            layer, values = _VGG_NAMES[layer], values.reshape(len(values), -1) if values.ndim == 4 else values
        renamed[layer + dot + part] = values
    return renamed


def recognise(tensors: Mapping[str, HostArray]) -> tuple[str, int] | None:
    """The architecture that has exactly these tensors, apart from its classifier's, and the number of classes.

    That number is 0 if the tensors include no classifier. Returns None if no architecture fits.
    """
    if tensors.keys().isdisjoint(_FIRST_TENSORS):
        return None
    for architecture in ARCHITECTURES:
        network = load_blueprint(architecture).network()
        weight, layer = network.head[0], network.module_of(network.head[0])
        wanted = {name: network.parameters[name].file_shape for name in network.parameters.keys() - network.head}
        found = {
            name: values.shape for name, values in tensors.items() if name in wanted or not is_of_head(name, layer)
        }
        if found == wanted:
            return architecture, len(tensors[weight]) if weight in tensors and tensors[weight].ndim else 0
    return None
