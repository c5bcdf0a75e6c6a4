"""The callbacks that report a run as it goes: log lines, the progress bar, metrics.jsonl and the step counter."""

import time

from kilonet.errors import InputError
from kilonet.host.progress import ProgressState
from kilonet.host.storage_faults import retrying
from kilonet_workers.evaluation.validation import describe_never_right
from kilonet_workers.monitoring.callbacks import Callback, LoggedStep, TrainingPlan, Validation
from kilonet_workers.monitoring.run_log import RunLog, logger
from kilonet_workers.monitoring.timing import SlowRanks, Speedometer, mean_split
from kilonet_workers.run.claim import ClaimedRun

_REDRAW_S = 0.2


class TextLogger(Callback):
    """Logs a line for each logged step and each validation, and a warning for a rank that stays slow."""

    output = "lines of the log"

    def __init__(self, log: RunLog) -> None:
        self._log, self._slow_ranks = log, SlowRanks()
        self._has_named_classes = False

    def on_start(self, plan: TrainingPlan) -> None:
        self._plan = plan

    def on_log(self, logged: LoggedStep) -> None:
        position = f"epoch {logged.epoch}/{self._plan.epochs}  step {logged.step}/{self._plan.total_steps}"
        times = "{:,.0f} ms data, {:,.0f} compute, {:,.0f} communication".format(*mean_split(logged.rank_times))
        line = f"{position}  loss {logged.loss:.4f}  lr {logged.lr:.3g}  {logged.speed}  ({times})"
        self._log.info(line, is_step_line=True)
        for warning in self._slow_ranks.warnings(logged.rank_times):
            self._log.warning(warning)

    def on_validation(self, validation: Validation) -> None:
        epoch = f"epoch {validation.epoch}/{self._plan.epochs}"
        for line in validation.lines():
            self._log.info(f"{epoch}  {line}")
        # Early on many classes are never right, so they are named once in the run's second half, and at its end.
        step, total = validation.step, self._plan.total_steps
        is_due = step == total or (2 * step > total and not self._has_named_classes)
        if is_due and (missed := describe_never_right(validation.predictions, self._plan.class_names)):
            self._log.info(f"{epoch}  {missed}")
            self._has_named_classes = True


class ProgressBar(Callback):
    """Reports the epoch, loss and speed a few times a second, as records that the command line draws as a bar."""

    output = "the progress bar"

    def __init__(self, speedometer: Speedometer) -> None:
        self._speedometer = speedometer
        self._loss, self._reported_at = "", 0.0

    def on_start(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._report(ProgressState("starting", plan.steps.start - 1, plan.total_steps))

    def on_step_end(self, step: int) -> None:
        if time.monotonic() - self._reported_at > _REDRAW_S:
            epoch = f"epoch {self._plan.epoch_of(step)}/{self._plan.epochs}"
            description = f"{epoch}{self._loss}  {self._speedometer.speed(step)}"
            self._report(ProgressState(description, step, self._plan.total_steps))

    def on_log(self, logged: LoggedStep) -> None:
        self._loss = f"  loss {logged.loss:.4f}"

    def close(self) -> None:
        self._report(self._state._replace(has_ended=True))

    def _report(self, state: ProgressState) -> None:
        self._state, self._reported_at = state, time.monotonic()
        logger.debug(str(state), extra={"progress": state})


class MetricsLogger(Callback):
    """Appends each logged step and each validation to metrics.jsonl."""

    output = "records, which are kept for the next try"

    def __init__(self, run: ClaimedRun, log: RunLog) -> None:
        self._run, self._log = run, log

    def on_log(self, logged: LoggedStep) -> None:
        self._run.record(**logged.record)

    def on_validation(self, validation: Validation) -> None:
        self._run.record(**validation.record)

    def on_end(self) -> None:
        try:
            retrying(self._run.flush_records)
        except (InputError, OSError) as error:  # a warning of its own, as there is no next try
            self._log.warn_of_failure("the last records", error)


class StepCounter(Callback):
    """Keeps the latest step in the run directory, so that --restarts can say how many steps a failure has cost."""

    output = "the count of updates that a restart makes again"

    def __init__(self, run: ClaimedRun) -> None:
        self._run = run

    def on_step_end(self, step: int) -> None:
        self._run.note_reached(step)
