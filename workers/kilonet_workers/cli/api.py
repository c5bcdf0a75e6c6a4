"""`kilonet.train`: a run from a notebook, a script, or a script under mpirun."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from math import inf
from numbers import Integral
from pathlib import Path
from typing import Any

from kilonet.errors import InputError
from kilonet.models.handed import HandedObjects
from kilonet.nn import Module
from kilonet_workers.cli.console import logging_to_console
from kilonet_workers.cli.ranks import abort_on_uncaught_errors, aborting_on_lone_errors
from kilonet_workers.cli.terminal import exit_at_once
from kilonet_workers.distributed.exit_status import INTERRUPTED
from kilonet_workers.distributed.job import Job
from kilonet_workers.distributed.launch import Launch, connect, has_launcher
from kilonet_workers.distributed.supervision import signals
from kilonet_workers.distributed.supervision.stalls import StallLimit
from kilonet_workers.distributed.supervision.watchdog import SIGNALLED, Watchdog
from kilonet_workers.monitoring.callbacks import Callback, StopTraining
from kilonet_workers.run.result import Run
from kilonet_workers.train import setup
from kilonet_workers.train.request import TrainingRequest

__all__ = ["Callback", "Run", "StopTraining", "train"]

logger = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]

# What watches a rank does so until the process ends.
_for_the_process = ExitStack()


def train(
    recipe: AnyPath | Module | Any,
    data: AnyPath | None = None,
    out: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback | type[Callback] | str] = (),
    *,
    init: AnyPath | None = None,
    branch_from: AnyPath | None = None,
    val: AnyPath | None = None,
    device: str = "auto",
    stop_after: int | None = None,
    workers: int | None = None,
    threads: int | None = None,
    stage: AnyPath | None = None,
    tensorboard: bool = False,
    verbose: bool = True,
) -> Run:
    """Trains a run in `out`, or resumes it, as `kilonet train` does. Under mpirun, every rank calls this.

    `recipe` is what that command takes, or else a module or a function from the number of classes to one. With None,
    the run goes on with its stored recipe and data, as with `kilonet resume`. `overrides` has recipe keys, such as
    {"optimizer.lr": 0.1}. There `model`, `loss` and `augment.custom` may be Python objects.

    Bad input raises InputError. Ctrl-C saves the run, and then raises KeyboardInterrupt.
    """
    handed = HandedObjects()
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        callbacks = [callbacks]
    named = [each for each in callbacks if isinstance(each, str)]
    if out is None or (data is None and recipe is not None):
        raise InputError(f"{'out' if out is None else 'data'}: is needed, as in train(recipe, data=PATH, out=PATH)")
    request = TrainingRequest(
        recipe=None if recipe is None else handed.recipe(recipe),
        data=_path("data", data),
        out=_path("out", out) or Path(),
        overrides=[*handed.overrides(overrides or {}), *handed.overrides({"callbacks": named} if named else {})],
        handed=handed,
        val=_path("val", val),
        device=device,
        init=_path("init", init),
        parent=_path("branch_from", branch_from),
        stop_after=_count("stop_after", stop_after, least=1),
        workers=_count("workers", workers, least=0),
        threads=_count("threads", threads, least=1),
        stage=None if stage is None else str(_path("stage", stage)),
        tensorboard=tensorboard,
        command=sys.orig_argv,
    )
    job = _job()
    with logging_to_console() if verbose else nullcontext(), _saving_on_signals(job), aborting_on_lone_errors(job.comm):
        try:
            outcome = setup.train(job, request, [each for each in callbacks if not isinstance(each, str)])
        except InputError as error:
            error.args = (str(error).replace("command line: ", "overrides: ", 1),)
            raise error.with_traceback(None) from None
        finally:
            job.stall_limit.beat(inf)  # what the script does next may take any time
        received = [number for number in job.comm.allgather(job.watchdog.stop_signal) if number]
    if outcome.was_interrupted and received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(INTERRUPTED)
    return Run(request.out, device, job.comm.rank)


@cache
def _job() -> Job:
    """Nothing watches a lone process, so that no fault in a run ends a notebook's kernel."""
    if not has_launcher():
        return Job(connect())
    watchdog = Watchdog(has_launcher=True)
    _for_the_process.enter_context(watchdog.running(exit_at_once))
    stall_limit = _for_the_process.enter_context(StallLimit(Launch().rank_stall_limit_s, watchdog))
    comm = connect()
    abort_on_uncaught_errors(comm)
    return Job(comm, watchdog, stall_limit)


@contextmanager
def _saving_on_signals(job: Job) -> Iterator[None]:
    """The first signal asks the loop to save and stop. A second Ctrl-C interrupts at once."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in signals.STOP_SIGNALS if is_main}

    def ask_to_stop(number: int, _: object) -> None:
        if job.watchdog.stop_signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if job.is_first and job.watchdog.stop_signal is None:
            threading.Thread(target=logger.info, args=[SIGNALLED]).start()  # the signal may have come during a print
        job.watchdog.stop_signal = signal.Signals(number)

    job.watchdog.stop_signal = None
    for number in before:
        signal.signal(number, ask_to_stop)
        signal.siginterrupt(number, False)  # MPI libraries do not all expect EINTR
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _path(name: str, given: object) -> Path | None:
    if given is not None and not isinstance(given, str | os.PathLike):
        raise InputError(f"{name}: should be a path, not a {type(given).__name__}")
    return None if given is None else Path(os.path.expanduser(given))  # noqa: PTH111  (pathlib's may raise)


def _count(name: str, given: object, least: int) -> int | None:
    if given is None:
        return None
    if not isinstance(given, Integral) or int(given) < least:
        raise InputError(f"{name}: should be a whole number from {least}, not {given!r}")
    return int(given)
