"""The table of the shipped models that are written in nn, and what is known of each without tracing it."""

import inspect
import math
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from functools import cache
from typing import Any

from pydantic import create_model

from kilonet import nn
from kilonet.config.documents import Document
from kilonet.config.section import Section
from kilonet.models.alexnet import alexnet
from kilonet.models.blueprint import IMAGENET_CLASSES
from kilonet.models.convnext import CONVNEXTS
from kilonet.models.efficientnet import EFFICIENTNETS
from kilonet.models.mobilenet_v3 import MOBILENETS_V3
from kilonet.models.plain_vit import PlainViT
from kilonet.models.regnet import REGNETS
from kilonet.models.resnet import RESNETS
from kilonet.models.vgg import vgg16
from kilonet.models.vit import VITS

# Each is a function from the number of classes to a module.
MODELS: dict[str, Callable[..., nn.Module]] = {
    **RESNETS,
    "vgg16": vgg16,
    "alexnet": alexnet,
    **VITS,
    "plain_vit_small_patch16_224": PlainViT,
    **CONVNEXTS,
    **EFFICIENTNETS,
    **MOBILENETS_V3,
    **REGNETS,
}

_FROM_MINUS_1_TO_1 = {"mean": 0.5, "std": 0.5}


def _bicubic(crop_pct: float, size: int = 224) -> dict[str, Any]:
    return {"image_size": size, "val_resize": math.floor(size / crop_pct), "interpolation": "bicubic"}


# Patterns of names, of which the first that matches counts. The values are those of timm's default weights.
_PREPROCESSING: dict[str, dict[str, Any]] = {
    "resnet*[0-9] vgg16 alexnet": {},  # torchvision's, which are a recipe's defaults
    "plain_vit_*": _FROM_MINUS_1_TO_1,
    "vit_*": _bicubic(0.9) | _FROM_MINUS_1_TO_1,
    "deit*": _bicubic(0.9),
    "efficientnet_b1": _bicubic(0.9, 240) | _FROM_MINUS_1_TO_1,
    "efficientnet_b2": _bicubic(0.875, 256),
    "efficientnet_b3": _bicubic(0.875, 288),
    "efficientnet_b4": _bicubic(0.875, 320),
    "convnext_nano convnext_tiny convnext_small regnety_032 regnety_040 resnext* seresnet*": _bicubic(0.95),
    "regnetx_008 regnet?_016 regnetx_032 regnety_004": _bicubic(0.965),
    "*": _bicubic(0.875),
}


def preprocessing_keys(name: str) -> dict[str, Any]:
    """The recipe keys that a model has where no recipe or weights set them."""
    return next(keys for names, keys in _PREPROCESSING.items() if any(fnmatch(name, each) for each in names.split()))


@cache
def tensor_shapes(name: str) -> dict[str, tuple[int, ...]]:
    """A model's tensors as files have them, without running statistics. The classifier's weight and bias are last."""
    return {path: tensor.shape for path, tensor in MODELS[name](IMAGENET_CLASSES).named_tensors()}


def parameter_count(name: str) -> int:
    return sum(math.prod(parameter.shape) for parameter in MODELS[name](IMAGENET_CLASSES).parameters())


def checked_arguments(name: str, arguments: Mapping[str, Any], document: Document) -> dict[str, Any]:
    """Validates `model_args` by the annotations of the model's function, as a recipe's own keys are."""
    parameters = inspect.signature(MODELS[name]).parameters
    fields: dict[str, Any] = {key: (parameters[key].annotation, ...) for key in arguments}
    kind = create_model(name, __base__=Section, **fields)
    return document.check(kind, dict(arguments), ("model_args",)).model_dump(mode="json")
