"""A thread that runs calls for the main one. A step has hundreds of small ops, so a pool's futures cost too much."""

import threading
import weakref
from queue import SimpleQueue

from kilonet.backends.base import Call

Outcome = SimpleQueue[BaseException | None]


class HelperThread:
    """The thread ends when this object is dropped."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Call, Outcome] | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), name="kilonet-cpu", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, call: Call) -> Outcome:
        """Returns a queue that will get what the call raised, or None."""
        outcome: Outcome = SimpleQueue()
        self._jobs.put((call, outcome))
        return outcome


def _serve(jobs: SimpleQueue[tuple[Call, Outcome] | None]) -> None:
    for call, outcome in iter(jobs.get, None):
        raised = _raised_by(call)
        del call  # or an idle thread would keep a program's memory alive
        outcome.put(raised)


def _raised_by(call: Call) -> BaseException | None:
    try:
        call()
    except BaseException as error:
        return error
    return None
