"""Tasks for a loader process whose read never returns, as on a file system whose server has gone."""

import threading


class StuckLocation:
    size = 1

    def read(self):
        threading.Event().wait()


class StuckTask:
    """Waits for the read."""

    locations = (StuckLocation(),)

    def perform(self, reads, memory):
        return [read() for read in reads]


class FailingTask(StuckTask):
    """Raises an error that a loader does not expect, while the read is under way."""

    def perform(self, reads, memory):
        return 1 / 0


class UnreadableTask(StuckTask):
    """Raises ValueError when it is unpickled."""

    def __reduce__(self):
        return int, ("not a number",)
