"""Reads pretrained weights from a run, a safetensors file, a timm folder, the Hugging Face hub or a .weights file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kilonet.config.extensions import reaches_outside
from kilonet.darknet.files.loading import is_darknet_weights, read_darknet_weights
from kilonet.errors import InputError, suggestion
from kilonet.formats import hub, runs, timm
from kilonet.formats.imagenet import imagenet_names
from kilonet.formats.pretrained import FUNCTION_KEYS, Pretrained, weights_source
from kilonet.formats.records import validations_at
from kilonet.formats.runs import Which, list_checkpoints
from kilonet.formats.snapshot import DamagedFileError, Score, TensorFile, read_tensor_file
from kilonet.models.blueprint import IMAGENET_CLASSES, Blueprint
from kilonet.models.lookup import load_blueprint, with_source
from kilonet.models.shipped import MODELS
from kilonet.optim.update import AVERAGE

_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")


def read_pretrained(
    path: Path,
    which: str = Which.LATEST,
    blueprint: Blueprint | None = None,
    classes: int | None = None,
) -> Pretrained:
    """Reads the weights at `path` by the kind of file. `which` chooses among a run directory's checkpoints.

    A .weights file has no names or shapes, so it needs the `blueprint` of its cfg. It may have the cfg's number of
    classes, or else `classes`. If the blueprint's model is the user's own, timm's architecture need not be known.
    """
    is_for_own_model = blueprint is not None and blueprint.recipe.model not in list(MODELS)
    repository = hub.repository_in(path)
    is_timm_folder = holds_timm_model(path)
    if which not in list(Which):
        raise InputError(f"which: '{which}' is not known; {suggestion(str(which), Which)}")
    if which == Which.EMA:
        return _ema_of(read_pretrained(path, Which.LATEST, blueprint, classes))
    if which != Which.LATEST and (is_timm_folder or not path.is_dir()):
        raise InputError(f"{path}: is one file, and which={which} chooses among a run directory's checkpoints")
    if repository is not None:
        return _from_hub(repository, is_for_own_model)
    if is_timm_folder:
        return _from_file(path / timm.WEIGHTS, is_for_own_model)
    if path.is_dir():
        return _from_run(path, which)
    if path.suffix.lower() in _PICKLE_SUFFIXES and path.is_file():
        remedy = "save the state_dict with safetensors.torch.save_file"
        raise InputError(f"{path}: is named as a pickle, which can run code, so kilonet never opens one; {remedy}")
    if is_darknet_weights(path, blueprint):
        return read_darknet_weights(path, blueprint, classes)
    return _from_file(path, is_for_own_model)


def holds_timm_model(folder: Path) -> bool:
    return (folder / timm.CONFIG).is_file() and not list_checkpoints(folder)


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
    # Weights never bring code to run, files to open, or weights for the classes of their own data.
    keys = {key: value for key, value in keys.items() if not reaches_outside(key, value) and key != "class_weights"}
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


def _from_file(path: Path, is_for_own_model: bool) -> Pretrained:
    file, config_path = read_tensor_file(path), path.with_name(timm.CONFIG)
    if file.has_model:
        return _from_kilonet_file(file)
    if path.name == timm.WEIGHTS and config_path.is_file():
        return _from_config(config_path, lambda: file, str(path), is_for_own_model)
    return _from_state_dict(file)


def _from_hub(repository: str, is_for_own_model: bool) -> Pretrained:
    origin, (owner, _, name) = f"hf:{repository}", repository.partition("/")
    if not (owner and name):
        raise InputError(f"{origin}: should be hf:OWNER/NAME, such as hf:timm/resnet50.a1_in1k")
    # timm's names begin with the architecture, so an unknown one fails without a download.
    if owner == "timm" and not is_for_own_model:
        timm.check_architecture(name.partition("@")[0].partition(".")[0].lower(), origin)
    config = hub.fetch(repository, timm.CONFIG)
    return _from_config(config, lambda: read_tensor_file(hub.fetch(repository, timm.WEIGHTS)), origin, is_for_own_model)


def _from_config(path: Path, read_weights: Callable[[], TensorFile], origin: str, is_for_own_model: bool) -> Pretrained:
    """Weights with timm's config.json, which is checked first, as they may need a long download."""
    config = timm.Config.read(path, origin)
    config.check_images(origin)
    architecture, arguments = (None, {}) if is_for_own_model else config.model(origin)
    file, model_keys = read_weights(), {f"model_args.{key}": value for key, value in arguments.items()}
    pretrained = Pretrained(
        origin,
        timm.with_our_names(file.weights),
        architectures=(architecture,) if architecture else (),
        recipe_keys={"blurpool": file.blurs} | config.recipe_keys() | model_keys,
    )
    if architecture:
        network = with_source(load_blueprint(architecture), weights_source(origin, model_keys)).network()
        network.check_weights(timm.without_head(pretrained.tensors_for(network), network), origin, with_head=False)
    if known := pretrained.architectures or timm.recognise(pretrained.tensors):
        classes = timm.count_classes(pretrained.tensors, known[0])
    else:
        pretrained, classes = replace(pretrained, tensors=timm.uncompiled(file.weights)), config.num_classes
    names = config.class_names(classes, origin) if classes else ()
    descriptions = tuple(config.descriptions.get(name, name) for name in names)
    display_names = () if descriptions == names else descriptions
    return replace(pretrained, class_names=names or _default_names(classes), display_names=display_names)


def _from_state_dict(file: TensorFile) -> Pretrained:
    """Weights that PyTorch saved, with their architecture if their names and shapes tell it."""
    origin, tensors, keys = str(file.path), timm.with_our_names(file.weights), {"blurpool": file.blurs}
    if not (found := timm.recognise(tensors)):
        return Pretrained(origin, timm.uncompiled(file.weights), recipe_keys=keys if file.blurs else {})
    names = _default_names(timm.count_classes(tensors, found[0]))
    return Pretrained(origin, tensors, architectures=found, class_names=names, recipe_keys=keys)


def _default_names(classes: int) -> tuple[str, ...]:
    return imagenet_names() if classes == IMAGENET_CLASSES else ()
