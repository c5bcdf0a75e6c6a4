"""Weights & Biases."""

from collections.abc import Sequence

import wandb

from kilonet.formats.records import Record
from kilonet_workers.monitoring.trackers.client import Bookmark, Client, Description, Ending, metrics_in

_KINDS = ("train", "val")


class WandbClient(Client):
    """Each record is a row of the history. W&B's own step counts rows, so charts use `train/step` or `val/step`."""

    def __init__(self, description: Description, bookmark: Bookmark) -> None:
        users = wandb.setup().settings
        self._run = run = wandb.init(
            id=bookmark.get("id"),
            entity=bookmark.get("entity") or None,
            project=bookmark.get("project") or users.project or "kilonet",
            name=None if bookmark else users.run_name or description.name,
            resume="allow",
            # The program, console and commit that W&B would find are the sender's.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, x_disable_meta=True),
        )
        run.config.update(description.hyperparameters | {"job": description.provenance}, allow_val_change=True)
        for kind in _KINDS:
            run.define_metric(f"{kind}/*", step_metric=f"{kind}/step")
        if run.offline:  # there is no server to say what it has
            self.location = f"{run.settings.sync_dir}, for `wandb sync`"
            self.reached, self._rows = bookmark.get("reached", {}), bookmark.get("rows", 0)
        else:
            self.location = run.url or run.id
            self.reached, self._rows = {kind: run.summary.get(f"{kind}/step", -1) for kind in _KINDS}, run.step

    def bookmark(self) -> Bookmark:
        run = self._run
        return {"id": run.id, "entity": run.entity, "project": run.project, "reached": self.reached, "rows": self._rows}

    def log(self, records: Sequence[Record]) -> None:
        for record in records:
            self._run.log(metrics_in(record), step=self._rows, commit=True)
            self._rows += 1

    def finish(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "failed"))
