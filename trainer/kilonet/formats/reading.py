"""Reads pretrained weights from a run, a safetensors file, a timm folder, the Hugging Face hub or a .weights file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kilonet.darknet.files.loading import is_darknet_weights, read_darknet_weights
from kilonet.errors import InputError, suggestion
from kilonet.formats import hub, runs, timm
from kilonet.formats.imagenet import imagenet_names
from kilonet.formats.pretrained import FUNCTION_KEYS, Pretrained
from kilonet.formats.records import validations_at
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import DamagedFileError, Score, TensorFile, read_tensor_file
from kilonet.models.blueprint import IMAGENET_CLASSES, Blueprint
from kilonet.optim.update import AVERAGE

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")


def read_pretrained(
    path: Path, which: str = Which.LATEST, blueprint: Blueprint | None = None, classes: int | None = None
) -> Pretrained:
    """Reads the weights at `path` by the kind of file. `which` chooses among a run directory's checkpoints.

    A .weights file has no names or shapes, so it needs the `blueprint` of its cfg. It may have the cfg's number of
    classes, or else `classes`.
    """
    repository = hub.repository_in(path)
    is_timm_folder = (path / timm.CONFIG).is_file() and not list_checkpoints(path)
    if which not in list(Which):
        raise InputError(f"which: '{which}' is not known; {suggestion(str(which), Which)}")
    if which == Which.EMA:
        return _ema_of(read_pretrained(path, Which.LATEST, blueprint, classes))
    if which != Which.LATEST and (is_timm_folder or not path.is_dir()):
        raise InputError(f"{path}: is one file, and which={which} chooses among a run directory's checkpoints")
    if repository is not None:
        return _from_hub(repository)
    if is_timm_folder:
        return _from_file(path / timm.WEIGHTS)
    if path.is_dir():
        return _from_run(path, which)
    if path.suffix.lower() in _PICKLE_SUFFIXES and path.is_file():
        remedy = "save the state_dict with safetensors.torch.save_file"
        raise InputError(f"{path}: is named as a pickle, which can run code, so kilonet never opens one; {remedy}")
    if is_darknet_weights(path, blueprint):
        return read_darknet_weights(path, blueprint, classes)
    return _from_file(path)


def _from_run(run: Path, which: str) -> Pretrained:
    if not (checkpoints := runs.checkpoints_in(runs.checkpoint_folder(run))):
        raise InputError(f"{run}: not a run directory with a checkpoint in checkpoints/")
    step, of_ema = max(checkpoints), False
    if which == Which.BEST:
        if not (best := runs.best_of(checkpoints, validations_at(run, checkpoints))):
            raise InputError(f"{run}: none of its checkpoints has been validated yet, so none is the best")
        step, of_ema = best.step, best.score.is_ema
    try:
        pretrained = _from_kilonet_file(read_tensor_file(checkpoints[step]))
    except DamagedFileError as error:
        raise InputError(f"{error}. Name another of its checkpoints, or resume the run, which skips it") from None
    return _ema_of(pretrained) if of_ema else pretrained


def _from_kilonet_file(file: TensorFile) -> Pretrained:
    stored, origin = file.snapshot, str(file.path)
    stored = replace(stored, score=stored.score or _logged_score(file.path, stored.step, of_ema=False))
    keys = stored.recipe.active_keys() | {key: getattr(stored.recipe, key) for key in FUNCTION_KEYS}
    del keys["model"]
    return Pretrained(
        origin,
        stored.weights,
        stored,
        class_names=stored.class_names,
        display_names=stored.display_names,
        recipe_keys=keys,
    )


def _ema_of(pretrained: Pretrained) -> Pretrained:
    if not pretrained.stored or not (average := pretrained.stored.state.get(AVERAGE)):
        raise InputError(f"{pretrained.origin}: holds no average of its weights; a run keeps one if it sets ema_decay")
    score = _logged_score(Path(pretrained.origin), pretrained.stored.step, of_ema=True)
    return replace(pretrained, tensors=average, stored=replace(pretrained.stored, weights=average, score=score))


def _logged_score(checkpoint: Path, step: int, of_ema: bool) -> Score | None:
    """A checkpoint's score from its run's records. It holds none itself, as it is saved before it is validated."""
    path = checkpoint.resolve()
    run = path.parent.parent
    record = validations_at(run, [step]).get(step) if path == runs.checkpoint_path(run, step) else None
    return runs.score_in(record, of_ema) if record else None


def _from_file(path: Path) -> Pretrained:
    file, config_path = read_tensor_file(path), path.with_name(timm.CONFIG)
    if file.has_model:
        return _from_kilonet_file(file)
    has_config = path.name == timm.WEIGHTS and config_path.is_file()
    return _from_state_dict(file, str(path), _checked_config(config_path, str(path)) if has_config else None)


def _from_hub(repository: str) -> Pretrained:
    origin, (owner, _, name) = f"hf:{repository}", repository.partition("/")
    if not (owner and name):
        raise InputError(f"{origin}: should be hf:OWNER/NAME, such as hf:timm/resnet50.a1_in1k")
    if owner == "timm":  # its names begin with the architecture, so an unknown one fails without a download
        timm.check_architecture(name.partition("@")[0].partition(".")[0].lower(), origin)
    config = _checked_config(hub.fetch(repository, timm.CONFIG), origin)
    return _from_state_dict(read_tensor_file(hub.fetch(repository, timm.WEIGHTS)), origin, config)


def _checked_config(path: Path, origin: str) -> timm.Config:
    config = timm.Config.read(path, origin)
    config.check(origin)
    return config


def _from_state_dict(file: TensorFile, origin: str, config: timm.Config | None) -> Pretrained:
    """Weights that PyTorch saved, with their architecture if it is known and what timm's config says of them."""
    tensors = timm.with_our_names(file.weights)
    keys: dict[str, Any] = {"blurpool": file.blurs}
    if not (found := timm.recognise(tensors)):
        if config:
            raise InputError(f"{origin}: its tensors are not those of {config.architecture}, which {timm.CONFIG} names")
        return Pretrained(origin, timm.uncompiled(file.weights), recipe_keys=keys if file.blurs else {})
    architecture, classes = found
    config_names = config.class_names(classes, origin) if config and classes else ()
    names = config_names or (imagenet_names() if classes == IMAGENET_CLASSES else ())
    pretrained = Pretrained(origin, tensors, architecture=architecture, class_names=names, recipe_keys=keys)
    if not config:
        return pretrained
    descriptions = tuple(config.descriptions.get(name, name) for name in config_names)
    return replace(
        pretrained,
        recipe_keys=keys | config.recipe_keys(),
        display_names=() if descriptions == config_names else descriptions,
    )
