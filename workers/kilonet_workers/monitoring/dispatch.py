"""Passes the loop's events to the callbacks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kilonet.graph.tensor import HostArray
from kilonet.user_code.mistakes import UserCodeError, explained
from kilonet_workers.monitoring.callbacks import Callback, Hook, StopTraining
from kilonet_workers.monitoring.run_log import RunLog
from kilonet_workers.run.result import Run


class Verdict(NamedTuple):
    """Why a callback wants the run to end."""

    message: str
    is_error: bool


class Callbacks:
    """An error in a built-in callback becomes a warning. An error in the user's, or a stop, becomes the `verdict`."""

    def __init__(self, built_in: Sequence[Callback] = (), log: RunLog | None = None) -> None:
        self._built_in, self._log = built_in, log
        self._own: Sequence[Callback] = ()
        self.verdict: Verdict | None = None

    def add_own(self, own: Sequence[Callback], run: Run, read_weights: Callable[[], dict[str, HostArray]]) -> None:
        self._own = own
        for callback in own:
            if isinstance(getattr(callback, "run", run), Run):  # and not an attribute of the user's own
                callback.run = run
            callback._read_weights = read_weights

    @property
    def wants_saves(self) -> bool:
        return any(type(callback).on_save is not Callback.on_save for callback in self._own)

    def notify(self, hook: Hook, *arguments: object) -> None:
        for callback in self._built_in:
            try:
                getattr(callback, hook)(*arguments)
            except Exception as error:
                assert self._log
                self._log.warn_of_failure(callback.output, error)
        for callback in self._own:
            self._notify_own(callback, hook, arguments)

    def _notify_own(self, callback: Callback, hook: Hook, arguments: tuple[object, ...]) -> None:
        name = type(callback).__name__
        if hook == "close":
            callback._read_weights = None  # or the user's object would keep the device's memory
        try:
            with explained(lambda line: f"{line}: {name}.{hook}" if line else f"{name}.{hook}"):
                try:
                    getattr(callback, hook)(*arguments)
                except StopTraining as stop:
                    self.verdict = self.verdict or Verdict(f"{name}: {stop}" if str(stop) else name, is_error=False)
        except UserCodeError as error:
            if hook == "close" and self._log:
                self._log.warning(str(error))
            elif not (self.verdict and self.verdict.is_error):
                self.verdict = Verdict(str(error), is_error=True)
