"""Chooses what a job starts from: its run's checkpoint, another run's, another model's weights, or new ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kilonet.backends.base import Backend
from kilonet.config.recipe import Precision, Recipe
from kilonet.config.sources import Author, Source, from_command_line, split_override
from kilonet.errors import InputError, RecipeUse
from kilonet.formats.criteria import with_criterion
from kilonet.formats.fine_tuning import adopt_recipe_keys, transfer
from kilonet.formats.pretrained import Pretrained
from kilonet.formats.reading import holds_timm_model, read_pretrained
from kilonet.formats.snapshot import Snapshot, check_storable
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import with_source
from kilonet.network.criterion import Criterion
from kilonet.runtime.costs import training_graph
from kilonet.runtime.linear_probe import feature_network
from kilonet.user_code import UserFunction
from kilonet_workers.data.discovery import DataSet, ValidationOptions
from kilonet_workers.data.holdout import PriorRun
from kilonet_workers.run.branching import branched, stored_state
from kilonet_workers.run.differences import environment_of
from kilonet_workers.run.directory import FirstCommand, RunDirectory, RunInfo
from kilonet_workers.run.own_code import OwnCode
from kilonet_workers.run.resuming import Resumption, absolute_name, stored_blueprint
from kilonet_workers.run.start import Start


@dataclass(frozen=True)
class StartingPoint:
    """Decides whether a job resumes, branches, fine-tunes or trains from scratch. It writes nothing.

    Call `early_recipe`, then `validation_options` to open the data with, and then `start`. Only rank 0 does, so the
    other nodes need not see the run directory.

    The run's own checkpoint wins over `init` and `parent`, so that the command that created a run also resumes it.
    """

    run: RunDirectory
    requested: Blueprint | None  # None for `kilonet resume`, which takes the run's recipe or the parent's
    overrides: Sequence[str]
    init: Path | None  # --init: the weights to fine-tune
    parent: Path | None  # --from: the run or checkpoint to branch from
    handed: Mapping[str, UserFunction] = field(default_factory=dict)  # to `kilonet.train`, by label

    def early_recipe(self) -> Recipe:
        """The recipe as far as it is known before the data and weights are read, after the checks that need neither.

        Its `holdout` and `precision` are final. Other keys may still follow the data or the weights.
        """
        if self.init and self.parent:
            raise InputError("--init and --from both say where to start; give one")
        if self.parent and self.run.path.resolve() in (self.parent.resolve(), self.parent.resolve().parent.parent):
            raise InputError(f"{self.parent}: a branch is a new run, so it needs another --out than {self.run.path}")
        if self._resumption:
            return self._resumption.blueprint.recipe
        blueprint = self._blueprint
        blueprint.check(RecipeUse.RUN)
        if blueprint.recipe.needs_weights and not (self.init or self.parent):
            raise InputError(
                f"{blueprint.resolution.name}: is for fine-tuning, as it sets fit_classifier or freeze_statistics, so "
                "it needs weights to start from; give --init MODEL, such as --init hf:timm/resnet18.a1_in1k"
            )
        return blueprint.recipe

    @property
    def precision(self) -> Precision:
        """The precision to open the device with."""
        return self._resumption.precision if self._resumption else self._blueprint.recipe.precision

    def validation_options(self, val: Path | None) -> ValidationOptions:
        """Where the validation images come from, given the job's --val."""
        if resumption := self._resumption:
            holdout = resumption.blueprint.recipe.holdout
            return ValidationOptions(val, holdout, earlier=resumption.trained, is_same_run=True)
        holdout = self._blueprint.recipe.holdout
        has_kilonet_parent = self.parent and (self.parent.is_dir() or self.parent.suffix.lower() == ".safetensors")
        earlier = PriorRun.of(stored_state(self._parent)) if holdout and has_kilonet_parent else None
        # A holdout that the user did not set gives way to a validation split. The exception is one that `resume --out`
        # takes from the parent, which applies as it did there unless --val is given.
        is_set_by_user = self._blueprint.resolution.is_users("holdout")
        is_inherited = not is_set_by_user and (self.requested is not None or val is not None)
        return ValidationOptions(val, holdout, is_holdout_inherited=is_inherited, earlier=earlier)

    def start(self, data: DataSet, backend: Backend[Any] | None) -> Start:
        """Reads or initialises the weights and optimiser state that training starts from.

        `backend` is None to check a job that will run elsewhere, as `kilonet slurm` does.
        """
        if resumption := self._resumption:
            code = OwnCode(resumption.blueprint, self.handed, resumption.stored)
            _, new = _describe_run(code, data, backend, resumption.stored.network.criterion.teacher_checksum)
            start = resumption.start(new, self.init, self.parent)
            return replace(start, warnings=(*start.warnings, *code.warnings(new.code)))
        data.check_outside(self.run.path)
        blueprint = self._blueprint
        given: Pretrained | None = None
        notes: list[str] = []
        if data.holdout != blueprint.recipe.holdout:
            blueprint = with_source(blueprint, Source("the data", Author.RUN, {"holdout": data.holdout}))
        blueprint = _for_labels_of(data, blueprint)
        if self.requested is None:
            given = self._parent
        elif path := self.init or self.parent:
            given = read_pretrained(path, blueprint=blueprint, classes=len(data.class_names))
            blueprint, notes = adopt_recipe_keys(blueprint, given, data.class_names, is_branch=bool(self.parent))
        code = OwnCode(blueprint, self.handed, None if self.requested else self._parent.stored)
        blueprint, new = _describe_run(code, data, backend)
        if new.code and self.run.code_folder.exists() and not self.run.is_run():
            raise InputError(f"{self.run.code_folder}: is where a run keeps a copy of your files; choose another --out")
        blueprint.check(RecipeUse.RUN, new.network)
        snapshot, weights_notes = self._with_weights(new, given)
        if needs_fitting := bool(self.init and new.recipe.fit_classifier):
            feature_network(new.network)  # refuses a network whose classifier cannot be fitted
        began = FirstCommand(blueprint.resolution.shipped_name, absolute_name(self.init), absolute_name(self.parent))
        info = RunInfo(first_step=snapshot.step, began=began, validation_set=new.data.validation_digest)
        all_notes = *_departure_notes(blueprint, new), *notes, *weights_notes
        warnings = *(() if given else _unread_folder(blueprint)), *code.warnings(new.code)
        return Start(snapshot, info, needs_fitting=needs_fitting, notes=all_notes, warnings=warnings)

    def _with_weights(self, new: Snapshot, given: Pretrained | None) -> tuple[Snapshot, list[str]]:
        """A new run with its initial weights, and notes for the log about where they came from."""
        if given is None:
            return replace(new, weights=new.network.initial_weights(new.recipe.seed)), []
        return transfer(given, new) if self.init else branched(new, given)

    @cached_property
    def _resumption(self) -> Resumption | None:
        """None if the job starts a new run."""
        if self.run.checkpoints() or not (self.requested or self.parent):
            return Resumption(self.run, self.requested, self._override_sources)
        return None

    @cached_property
    def _blueprint(self) -> Blueprint:
        """A new run's blueprint: the requested one, or the parent's with the overrides."""
        if self.requested:
            return self.requested
        parent = stored_state(self._parent)
        as_trained = replace(parent, recipe=parent.recipe.model_copy(update={"precision": parent.precision}))
        return stored_blueprint(as_trained, self._parent.origin, self._override_sources)

    @cached_property
    def _parent(self) -> Pretrained:
        assert self.parent
        return read_pretrained(self.parent)

    @property
    def _override_sources(self) -> list[Source]:
        """The command line's KEY=VALUE overrides, unless `requested` already includes them."""
        return [] if self.requested else [from_command_line(map(split_override, self.overrides))]


def _for_labels_of(data: DataSet, blueprint: Blueprint) -> Blueprint:
    """Sets `multi_label` from the data."""
    if blueprint.recipe.multi_label == data.is_multi_label:
        return blueprint
    if blueprint.resolution.is_users("multi_label"):
        labels = "several labels for an image" if data.is_multi_label else "one label for each image"
        problem = f"{data.train.source} has {labels}; leave this key out, as a run takes it from its data"
        raise blueprint.resolution.document.error(("multi_label",), problem)
    return with_source(blueprint, Source("the data", Author.RUN, {"multi_label": data.is_multi_label}))


def _describe_run(
    code: OwnCode, data: DataSet, backend: Backend[Any] | None, teacher_checksum: str | None = None
) -> tuple[Blueprint, Snapshot]:
    """Completes the blueprint for the data's size and classes, and describes its run as a snapshot without weights."""
    blueprint = code.blueprint
    if not (steps_per_epoch := blueprint.recipe.steps_per_epoch(len(data.train))):
        images = f"{len(data.train)} training images in {data.train.source}"
        raise InputError(f"batch: {blueprint.recipe.batch} is larger than the {images}")
    blueprint = with_source(blueprint, steps_per_epoch=steps_per_epoch)
    network = blueprint.network(len(data.class_names))
    recipe = blueprint.recipe.with_gradient_bits(network.classes)
    network.check_trainable()
    formula = code.earlier.network.criterion.formula if code.earlier and code.is_inherited("loss") else None
    new = Snapshot(
        replace(network, criterion=Criterion(formula, teacher_checksum=teacher_checksum)),
        recipe,
        data.class_names,
        {},
        data.display_names,
        steps_per_epoch=steps_per_epoch,
        data=data.fingerprint(),
        environment=environment_of(backend) if backend else {},
        code=code.functions(),
    )
    new = with_criterion(new)
    for size in {recipe.size_in(0), recipe.image_size}:  # refuses shapes that do not fit, before any costly work
        training_graph(new.network, recipe, (recipe.micro_batch, *recipe.training_shape(size)))
    check_storable(new)
    return blueprint, new


def _unread_folder(blueprint: Blueprint) -> Iterator[str]:
    if holds_timm_model(Path(name := blueprint.source)):
        yield f"{name} starts from random weights, and not from the folder of that name; for those, give --init {name}"


def _departure_notes(blueprint: Blueprint, new: Snapshot) -> Iterator[str]:
    """Notes for the log about where the run departs from the model's file or the recipe's."""
    recipe, classes, source, resolution = new.recipe, new.network.classes, blueprint.source, blueprint.resolution
    if blueprint.own_classes not in (None, classes):
        yield f"model   {source} has {blueprint.own_classes} outputs, so its classifier gets the data's {classes}"
    if "max_batches" in resolution.settings and "epochs" not in resolution.settings and not recipe.max_batches:
        yield f"recipe  {resolution.name} sets no max_batches, so the run ends after {recipe.epochs} epochs"
