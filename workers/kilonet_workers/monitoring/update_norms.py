"""The callback that measures how far one step moves each layer's weights, for the report and for --norms."""

import numpy as np

from kilonet.backends.base import Reader
from kilonet.graph.parameters import Role
from kilonet.graph.tensor import round_up
from kilonet.host.formatting import table
from kilonet.runtime.inspection import norm_of
from kilonet.runtime.replica import Replica
from kilonet_workers.monitoring.callbacks import Callback, TrainingPlan
from kilonet_workers.monitoring.insights import INSIGHTS_OUTPUT, InsightWriter
from kilonet_workers.monitoring.run_log import RunLog

# About how many steps of a run the report gets.
_SAMPLES = 40


class UpdateNorms(Callback):
    """Copies the weights before and after a few steps, and gives each layer's weight norm and update norm.

    The copies are only queued. They are compared when the loop next waits for the device anyway, so this never makes
    the host wait. The update is the learning rate times the optimiser's direction, momentum and decay included.
    """

    output = INSIGHTS_OUTPUT

    def __init__(self, replica: Replica, insights: InsightWriter, log: RunLog, *, show: bool) -> None:
        self._replica, self._insights, self._log, self._show = replica, insights, log, show
        self._pending: dict[int, tuple[Reader, Reader]] = {}  # the weights before and after, by step
        self._free: list[tuple[Reader, Reader]] = []

    def on_start(self, plan: TrainingPlan) -> None:
        self._plan = plan
        # Logged steps, so that each is compared at once and one pair of buffers serves them all.
        self._sample_every = round_up(max(plan.total_steps // _SAMPLES, 1), plan.recipe.log_every)
        # Allocating pinned memory may wait for a GPU, so there it is done now, with a second pair for --norms, whose
        # first step is not a logged one. On the CPU the memory is better given back between samples.
        self._keeps_buffers = not self._replica.backend.uses_host_memory
        if self._keeps_buffers:
            self._free = [self._new_readers() for _ in range(2 if self._show else 1)]

    def on_step_start(self, step: int) -> None:
        if step % self._sample_every == 0 or step == self._plan.steps[-1] or self._is_shown(step):
            before, _ = self._pending[step] = self._free.pop() if self._free else self._new_readers()
            before.start()

    def on_step_end(self, step: int) -> None:
        if step in self._pending:
            _, after = self._pending[step]
            after.start()

    def on_device_idle(self) -> None:
        pending, self._pending = self._pending, {}
        if self._keeps_buffers:
            self._free += pending.values()
        norms_by_step = {step: self._norms(*readers) for step, readers in pending.items()}
        for step, norms in norms_by_step.items():
            if self._is_shown(step):
                self._log_table(step, norms)
        for step, norms in norms_by_step.items():
            self._insights.note_ratios(step, norms)

    def _new_readers(self) -> tuple[Reader, Reader]:
        return self._replica.weights_reader(), self._replica.weights_reader()

    def _is_shown(self, step: int) -> bool:
        steps = self._plan.steps
        return self._show and (step % self._plan.recipe.log_every == 0 or step in (steps[0], steps[-1]))

    def _norms(self, *readers: Reader) -> dict[str, tuple[float, float]]:
        """The norm of each weight matrix, and of its change."""
        before, after = (self._replica.layout.unflatten(reader.result()) for reader in readers)
        names = [name for name, parameter in self._replica.network.parameters.items() if parameter.role is Role.DECAYED]
        with np.errstate(all="ignore"):  # the loop reports a divergence
            return {name: (norm_of([before[name]]), norm_of([after[name] - before[name]])) for name in names}

    def _log_table(self, step: int, norms: dict[str, tuple[float, float]]) -> None:
        rows = [(f"step {step}", "weight norm", "lr x update norm", "ratio")]
        for name, (size, change) in norms.items():
            rows.append((name, f"{size:.4g}", f"{change:.4g}", f"{change / size:.2e}" if size else "-"))
        for line in table(rows, left_columns=1):
            self._log.info(line)
