"""The bad images that a job has met, on all its ranks."""

from collections.abc import Callable, Mapping

from kilonet_workers.distributed.comm.base import Communicator

# So that a small set does not stop at its first.
_ALWAYS_TOLERATED = 5


class BadImages:
    def __init__(self, report: Callable[[str], object]) -> None:
        self.known: dict[int, str] = {}  # what is wrong, by sample
        self.unshared: dict[int, str] = {}
        self._report = report

    def note(self, found: Mapping[int, str]) -> None:
        self.unshared |= {index: problem for index, problem in found.items() if index not in self.known}

    def share(self, comm: Communicator) -> None:
        """All ranks call this together. Each image is reported once."""
        new = {index: problem for found in comm.allgather(self.unshared) for index, problem in found.items()}
        self.unshared = {}
        for index in sorted(new):
            self.known[index] = new[index]
            self._report(new[index])


def max_tolerated(samples: int, max_share: float) -> int:
    return max(int(max_share * samples), _ALWAYS_TOLERATED) if max_share else 0
