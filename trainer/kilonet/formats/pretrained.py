"""Weights from anywhere, with whatever their source says of their classes and images."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kilonet.errors import InputError
from kilonet.formats import hub, timm
from kilonet.formats.darknet import weights as darknet
from kilonet.formats.imagenet import imagenet_names
from kilonet.formats.runs import Which, by_preference, first_intact, list_checkpoints
from kilonet.formats.snapshot import Snapshot, TensorFile, read_tensor_file
from kilonet.graph.tensor import HostArray
from kilonet.models.blueprint import IMAGENET_CLASSES, Blueprint
from kilonet.optim.optimizers import AVERAGE

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")
_DARKNET_KEYS = {"interpolation": "darknet", "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


@dataclass(frozen=True)
class Pretrained:
    origin: str
    tensors: dict[str, HostArray]
    stored: Snapshot | None = None  # if kilonet wrote them
    architecture: str | None = None  # if timm or torchvision did, and it is one of ours
    class_names: tuple[str, ...] = ()  # none if they are not known
    display_names: tuple[str, ...] = ()
    recipe_keys: dict[str, Any] = field(default_factory=dict)  # for their images
    seen: int | None = None  # if Darknet wrote them
    is_partial: bool = False


def read_pretrained(
    path: Path, which: str = Which.LATEST, blueprint: Blueprint | None = None, classes: int | None = None
) -> Pretrained:
    """From a run, a safetensors file, timm's folder or the hub. Darknet's file needs the `blueprint` of its cfg.

    That file may have the cfg's own number of classes, or else `classes`.
    """
    repository, is_timm_folder = hub.repository_in(path), (path / timm.CONFIG).is_file() and not list_checkpoints(path)
    if which == Which.EMA:
        return _averaged(read_pretrained(path, Which.LATEST, blueprint, classes))
    if which != Which.LATEST and (is_timm_folder or not path.is_dir()):
        raise InputError(f"{path}: is one file, and which={which} chooses among a run directory's checkpoints")
    if repository is not None:
        return _from_hub(repository)
    if is_timm_folder:
        return _from_file(path / timm.WEIGHTS)
    if path.is_dir():
        checkpoints = by_preference(path, which)
        return _ours(first_intact(checkpoints, lambda damage: warn(f"passing over a damaged checkpoint, {damage}")))
    if path.suffix.lower() in _PICKLE_SUFFIXES and path.is_file():
        remedy = "save the state_dict with safetensors.torch.save_file"
        raise InputError(f"{path}: is named as a pickle, which can run code, so kilonet never opens one; {remedy}")
    if blueprint and blueprint.cfg and path.suffix.lower() != ".safetensors":
        return _from_darknet(path, blueprint, classes)
    if darknet.is_named_as_weights(path) and path.is_file():
        raise InputError(f"{path}: Darknet's weights need their .cfg, as the model or recipe")
    return _from_file(path)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _ours(file: TensorFile) -> Pretrained:
    stored = file.snapshot()
    keys = {key: getattr(stored.recipe, key) for key in _DARKNET_KEYS}
    return Pretrained(str(file.path), file.weights, stored, None, stored.class_names, stored.display_names, keys)


def _averaged(given: Pretrained) -> Pretrained:
    if not given.stored or not (average := given.stored.state.get(AVERAGE)):
        raise InputError(f"{given.origin}: holds no average of its weights; a run keeps one if it sets ema_decay")
    return replace(given, tensors=average, stored=replace(given.stored, weights=average))


def _from_file(path: Path) -> Pretrained:
    file, beside = read_tensor_file(path), path.with_name(timm.CONFIG)
    if file.fails_checksum:
        warn(f"{path}: does not match its checksum, so it has been edited or damaged")
    if file.has_model:
        return _ours(file)
    has_config = path.name == timm.WEIGHTS and beside.is_file()
    return _foreign(file, str(path), _checked_config(beside, str(path)) if has_config else None)


def _from_hub(repository: str) -> Pretrained:
    origin, (owner, _, name) = f"hf:{repository}", repository.partition("/")
    if not (owner and name):
        raise InputError(f"{origin}: should be hf:OWNER/NAME, such as hf:timm/resnet50.a1_in1k")
    if owner == "timm":  # whose names begin with the architecture, so there is no need to ask
        timm.check_architecture(name.partition("@")[0].partition(".")[0].lower(), origin)
    config = _checked_config(hub.fetch(repository, timm.CONFIG), origin)
    return _foreign(read_tensor_file(hub.fetch(repository, timm.WEIGHTS)), origin, config)


def _checked_config(path: Path, origin: str) -> timm.Config:
    config = timm.Config.read(path, origin)
    config.check(origin)
    return config


def _foreign(file: TensorFile, origin: str, config: timm.Config | None) -> Pretrained:
    tensors = timm.with_our_names(file.weights)
    if not (found := timm.recognise(tensors)):
        if config:
            raise InputError(f"{origin}: its tensors are not those of {config.architecture}, which {timm.CONFIG} names")
        return Pretrained(origin, file.weights)
    architecture, classes = found
    own = config.class_names(classes, origin) if config and classes else ()
    names = own or (imagenet_names() if classes == IMAGENET_CLASSES else ())
    pretrained = Pretrained(origin, tensors, architecture=architecture, class_names=names)
    if not config:
        return pretrained
    shown = tuple(config.label_descriptions.get(name, name) for name in own)
    return replace(pretrained, recipe_keys=config.recipe_keys(), display_names=() if shown == own else shown)


def _from_darknet(path: Path, blueprint: Blueprint, classes: int | None) -> Pretrained:
    assert blueprint.cfg
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    networks = [blueprint.network(count) for count in dict.fromkeys((None, classes))]
    tensors, seen, is_partial = darknet.read_weights(path, networks, blueprint.cfg.file_keys, blueprint.recipe.seed)
    if unfit := next((name for name, values in tensors.items() if not np.isfinite(values).all()), None):
        warn(f"{path}: '{unfit}' holds values that are not finite, as after a run that diverged")
    return Pretrained(str(path), tensors, recipe_keys=_DARKNET_KEYS, seen=seen, is_partial=is_partial)
