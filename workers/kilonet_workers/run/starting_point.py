"""Chooses what a job starts from: its run's checkpoint, another run's, another model's weights, or new ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kilonet.backends.base import Backend
from kilonet.backends.selection import check_precision
from kilonet.config.recipe import Recipe
from kilonet.config.sources import Author, Source, from_command_line, split_override
from kilonet.errors import InputError, Use
from kilonet.formats.fine_tuning import adopting, transfer
from kilonet.formats.pretrained import Pretrained, read_pretrained
from kilonet.formats.snapshot import Snapshot, check_storable
from kilonet.models.blueprint import Blueprint
from kilonet.models.lookup import with_source
from kilonet.runtime.costs import training_graph
from kilonet.runtime.linear_probe import feature_network
from kilonet_workers.data.discovery import DataSet, Splitting
from kilonet_workers.data.holdout import Trained
from kilonet_workers.run.branching import branched, stored_state
from kilonet_workers.run.differences import environment_of
from kilonet_workers.run.directory import Beginning, Marker, RunDirectory
from kilonet_workers.run.resuming import Resumption, laid_over, spelled_out
from kilonet_workers.run.start import Start


@dataclass(frozen=True)
class StartingPoint:
    """Only rank 0 uses one, so the other nodes need not see the run directory. It writes nothing.

    The run's own checkpoint wins over `init` and `parent`, so that the command that began a run also resumes it.
    """

    run: RunDirectory
    asked: Blueprint | None  # None to take the recipe from the run, or from the parent
    overrides: Sequence[str]
    init: Path | None
    parent: Path | None

    def early_recipe(self) -> Recipe:
        """Refuses what it can without the data and the weights. Those change neither `holdout` nor `precision`."""
        if self.init and self.parent:
            raise InputError("--init and --from both say where to start; give one")
        if self.parent and self.run.path.resolve() in (self.parent.resolve(), self.parent.resolve().parent.parent):
            raise InputError(f"{self.parent}: a branch is a new run, so it needs another --out than {self.run.path}")
        if self._resumption:
            return self._resumption.blueprint.recipe
        blueprint = self._blueprint
        blueprint.check(Use.RUN)
        if blueprint.recipe.needs_weights and not (self.init or self.parent):
            raise InputError(
                f"{blueprint.resolution.name}: is for fine-tuning, as it sets fit_classifier or freeze_statistics, so "
                "it needs weights to start from; give --init MODEL, such as --init hf:timm/resnet18.a1_in1k"
            )
        return blueprint.recipe

    def splitting(self, val: Path | None) -> Splitting:
        if resumption := self._resumption:
            share = resumption.blueprint.recipe.holdout
            return Splitting(val, share, earlier=resumption.trained, is_same_run=True)
        share, is_own = self._blueprint.recipe.holdout, self._blueprint.resolution.is_users("holdout")
        is_ours = self.parent and (self.parent.is_dir() or self.parent.suffix.lower() == ".safetensors")
        earlier = Trained.of(stored_state(self._parent)) if share and is_ours else None
        # A parent's own holdout stands beside a validation split, as it did for the parent.
        return Splitting(val, share, not is_own and (self.asked is not None or bool(val)), earlier)

    def start(self, data: DataSet, backend: Backend[Any] | None) -> Start:
        """Without a backend it only refuses what it can, for a job that will run elsewhere."""
        if resumption := self._resumption:
            return resumption.start(_run_of(resumption.blueprint, data, backend)[1], self.init, self.parent)
        data.check_outside(self.run.path)
        blueprint, given, notes = self._blueprint, None, list[str]()
        if data.holdout != blueprint.recipe.holdout:
            blueprint = with_source(blueprint, Source("the data", Author.RUN, {"holdout": data.holdout}))
        if self.asked is None:
            given = self._parent
        elif path := self.init or self.parent:
            given = read_pretrained(path, blueprint=blueprint, classes=len(data.class_names))
            blueprint, notes = adopting(blueprint, given, data.class_names, is_branch=bool(self.parent))
        blueprint, new = _run_of(blueprint, data, backend)
        blueprint.check(Use.RUN)
        if backend and blueprint.resolution.is_users("precision"):
            check_precision(new.recipe.precision, on_cpu=backend.uses_host_memory)
        if given is None:
            snapshot, more = replace(new, weights=new.network.initial_weights(new.recipe.seed)), list[str]()
        else:
            snapshot, more = transfer(given, new) if self.init else branched(new, given)
        if needs_fitting := bool(self.init and new.recipe.fit_classifier):
            feature_network(new.network)  # refuses one that cannot be fitted
        began = Beginning(blueprint.resolution.shipped_name, spelled_out(self.init), spelled_out(self.parent))
        marker = Marker(None, snapshot.step, began, new.data.validation_digest)
        return Start(snapshot, marker, needs_fitting=needs_fitting, notes=(*_on_cfg(blueprint, new), *notes, *more))

    @cached_property
    def _resumption(self) -> Resumption | None:
        if self.run.checkpoints() or not (self.asked or self.parent):
            return Resumption(self.run, self.asked, self._typed)
        return None

    @cached_property
    def _blueprint(self) -> Blueprint:
        return self.asked or laid_over(stored_state(self._parent), self._parent.origin, self._typed)

    @cached_property
    def _parent(self) -> Pretrained:
        assert self.parent
        return read_pretrained(self.parent)

    @property
    def _typed(self) -> list[Source]:
        return [] if self.asked else [from_command_line(map(split_override, self.overrides))]


def _run_of(blueprint: Blueprint, data: DataSet, backend: Backend[Any] | None) -> tuple[Blueprint, Snapshot]:
    """The blueprint once it has met the data, and its run, without weights."""
    if not (steps_per_epoch := blueprint.recipe.steps_per_epoch(len(data.train))):
        images = f"{len(data.train)} training images in {data.train.source}"
        raise InputError(f"batch: {blueprint.recipe.batch} is larger than the {images}")
    blueprint = with_source(blueprint, steps_per_epoch=steps_per_epoch)
    recipe, network = blueprint.recipe, blueprint.network(len(data.class_names))
    network.check_trainable()
    for size in {recipe.size_in(0), recipe.image_size}:  # refuses shapes that do not fit, before any costly work
        training_graph(network, recipe, (recipe.micro_batch, *recipe.training_shape(size)))
    new = Snapshot(
        network,
        recipe,
        data.class_names,
        {},
        data.display_names,
        steps_per_epoch=steps_per_epoch,
        data=data.fingerprint(),
        environment=environment_of(backend) if backend else {},
    )
    check_storable(new)
    return blueprint, new


def _on_cfg(blueprint: Blueprint, new: Snapshot) -> Iterator[str]:
    recipe, classes, source = new.recipe, new.network.classes, blueprint.source
    if blueprint.own_classes not in (None, classes):
        yield f"cfg     {source} has {blueprint.own_classes} outputs, so its classifier gets the data's {classes}"
    if blueprint.cfg and not recipe.max_batches and "epochs" not in blueprint.resolution.settings:
        yield f"cfg     {source} sets no max_batches, so the run ends after {recipe.epochs} epochs"
