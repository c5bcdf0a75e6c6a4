"""Reads timm's config.json, and recognises the architecture of a state_dict from timm or torchvision."""

import difflib
import inspect
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.host.text import read_limited
from kilonet.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from kilonet.models.lookup import load_blueprint
from kilonet.models.shipped import MODELS, tensor_shapes
from kilonet.network.network import Network

CONFIG, WEIGHTS = "config.json", "model.safetensors"

_MAX_CONFIG_BYTES = 64 << 20
# timm's VGG has convolutions where torchvision's has connected layers. The values are in the same order.
_VGG_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
# Each shipped model has one of these.
_FIRST_TENSORS = tuple(
    f"{module}.weight"
    for module in ("conv1", "conv1.0", "features.0", "patch_embed.proj", "stem.0", "stem.conv", "conv_stem")
)
_STATISTICS = (".running_mean", ".running_var")
_USUAL_HEADS = ("fc", "head", "classifier")
# These, and the dropout rates, do not change what given weights predict.
_HARMLESS_ARGUMENTS = ("num_classes", "zero_init_last", "dynamic_img_size")
_DROPOUT_RATE = re.compile(r"(\w+_)?drop(_\w+)?_rate")


class _PretrainedCfg(BaseModel):
    """The keys of timm's `pretrained_cfg` that kilonet uses."""

    input_size: tuple[int, int, int] = (3, 224, 224)
    fixed_input_size: bool = False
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
    num_classes: int = 0
    global_pool: str | None = None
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

    def check_images(self, origin: str) -> None:
        """Raises InputError if kilonet cannot reproduce the preprocessing."""
        images = self.pretrained_cfg or self
        channels, height, width = images.input_size
        if (channels, width, images.crop_mode) != (3, height, "center"):
            raise InputError(f"{origin}: kilonet takes timm's models with square RGB centre crops")

    def model(self, origin: str) -> tuple[str, dict[str, Any]]:
        """The shipped model that it describes, with its `model_args`. Raises InputError if there is none."""
        name = self.architecture or ", ".join(self.architectures or ["not named"])
        check_architecture(name, origin)
        known, images = load_blueprint(name).model.argument_names or (), self.pretrained_cfg or self
        pool, words = ("token", "its class token") if "cls_token" in _body_of(name) else ("avg", "average pooling")
        if self.global_pool not in (None, pool):
            raise InputError(f"{origin}: has global_pool '{self.global_pool}', but kilonet's {name} uses {words}")
        arguments = {"img_size": images.input_size[1]} if images.fixed_input_size and "img_size" in known else {}
        for key, value in self.model_args.items():
            is_usual = (key, value) in (("in_chans", 3), ("global_pool", pool))
            if is_usual or key in _HARMLESS_ARGUMENTS or _DROPOUT_RATE.fullmatch(key):
                continue
            if key not in known or key == "in_chans":
                raise InputError(f"{origin}: changes {name} by {key}, which kilonet cannot follow")
            is_square = key in ("img_size", "patch_size") and isinstance(value, list) and value[:1] == value[1:] != []
            arguments[key] = value[0] if is_square else value
        defaults = inspect.signature(MODELS[name]).parameters
        return name, {key: value for key, value in arguments.items() if value != defaults[key].default}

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
    if name not in MODELS:
        (nearest,) = difflib.get_close_matches(name, MODELS, n=1, cutoff=0)
        raise InputError(
            f"{origin}: its architecture is {name}, which kilonet lacks. The nearest in `kilonet models` is {nearest}. "
            "A model that you write with the same tensors can take these weights, by --init or --weights"
        )


def without_prefix(tensors: dict[str, HostArray], first: str) -> dict[str, HostArray]:
    """Removes a wrapper's prefix, such as `module.` or `model.`, so that one tensor gets the name `first`."""
    if first in tensors:
        return tensors
    prefix = min((name.removesuffix(first) for name in tensors if name.endswith(f".{first}")), key=len, default="")
    renamed = {name.removeprefix(prefix): values for name, values in tensors.items()}
    # A block, such as layer1.0, may have a tensor of that name too, but it holds few of the others.
    is_wrapper = 2 * sum(name.startswith(prefix) for name in tensors) >= len(tensors)
    return renamed if is_wrapper and len(renamed) == len(tensors) else tensors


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


def without_head(tensors: Mapping[str, HostArray], network: Network) -> dict[str, HostArray]:
    """The tensors without the network's classifier, or whatever stands in its place."""
    layer, body = network.module_of(network.head[0]), network.parameters.keys() - network.head
    return {
        name: values
        for name, values in tensors.items()
        if name in body or not (name in network.head or _is_of_head(name, layer))
    }


def count_classes(tensors: Mapping[str, HostArray], architecture: str) -> int:
    """The rows of that model's classifier, or 0 if the tensors include none."""
    weight = list(tensor_shapes(architecture))[-2]
    return len(tensors[weight]) if weight in tensors and tensors[weight].ndim else 0


def recognise(tensors: Mapping[str, HostArray]) -> tuple[str, ...]:
    """The shipped models that have exactly these tensors, apart from their classifier's. A DeiT has a ViT's."""
    if tensors.keys().isdisjoint(_FIRST_TENSORS):
        return ()
    shapes = {name: values.shape for name, values in tensors.items() if not name.endswith(_STATISTICS)}

    def fits(architecture: str) -> bool:
        body = _body_of(architecture)
        return body == {name: shape for name, shape in shapes.items() if name in body or not _is_of_head(name)}

    if (first := next(filter(fits, MODELS), None)) is None:
        return ()
    return tuple(name for name, build in MODELS.items() if build is MODELS[first])


def _body_of(architecture: str) -> dict[str, tuple[int, ...]]:
    return dict(list(tensor_shapes(architecture).items())[:-2])


def _is_of_head(tensor: str, *classifier: str) -> bool:
    """Whether a tensor belongs to the classifier or to what replaced it, such as a Sequential or a wrapper's head."""
    return tensor.startswith(tuple(f"{name}." for name in (*classifier, *_USUAL_HEADS)))
