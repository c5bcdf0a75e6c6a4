"""A run's log, whose lines go both to train.log and to the `logging` module."""

import logging

from kilonet_workers.distributed.exit_status import lines_for
from kilonet_workers.monitoring import TRAINING_LOGGER
from kilonet_workers.run.claim import ClaimedRun, LostClaimError

logger = logging.getLogger(TRAINING_LOGGER)


class RunLog:
    """Rank 0's log. train.log gets every line, however `logging` is configured, and a failure to write ends no run."""

    def __init__(self, run: ClaimedRun) -> None:
        self._run = run
        self._failed_outputs: set[str] = set()

    def info(self, text: str, *, is_step_line: bool = False) -> None:
        """Logs a line. On a terminal, the progress bar is shown in place of those marked `is_step_line`."""
        self.write(text)
        logger.info(text, extra={"is_step_line": is_step_line})

    def warning(self, text: str) -> None:
        self.write(f"warning: {text}")
        logger.warning(text)

    def write(self, text: str) -> None:
        """Adds a line to train.log alone, as for an error that is also raised."""
        try:
            self._run.log(text)
        except Exception as error:
            self.warn_of_failure("lines of the log", error)

    def warn_of_failure(self, output: str, error: Exception) -> None:
        """Warns that the `output` is not being written, once for each output."""
        # The loop checks the claim itself, and ends the job if it is lost.
        if output not in self._failed_outputs and not isinstance(error, LostClaimError):
            self._failed_outputs.add(output)
            self.warning(f"{self._run.shown(lines_for(error)[0])}; training goes on without writing {output}")
