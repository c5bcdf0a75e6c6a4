"""Keeps track of the unreadable images that a job's ranks have found."""

from collections.abc import Callable, Mapping

from kilonet_workers.distributed.comm.base import Communicator

# So that one bad image does not stop a run on a small data set.
_ALWAYS_TOLERATED = 5


class BadImages:
    """The bad images of one split. Each rank notes those that it finds, and `share` merges the ranks' lists.

    `report` is called once for each image, with what is wrong with it.
    """

    def __init__(self, report: Callable[[str], object]) -> None:
        self.known: dict[int, str] = {}  # each sample's problem, the same on all ranks
        self.unshared: dict[int, str] = {}  # found by this rank since the last `share`
        self._report = report

    def note(self, found: Mapping[int, str]) -> None:
        self.unshared |= {index: problem for index, problem in found.items() if index not in self.known}

    def share(self, comm: Communicator) -> None:
        """Gathers every rank's new bad images into `known`, and reports them. All ranks must call this together."""
        new = {index: problem for found in comm.allgather(self.unshared) for index, problem in found.items()}
        self.unshared = {}
        for index in sorted(new):
            self.known[index] = new[index]
            self._report(new[index])


def max_tolerated(samples: int, max_share: float) -> int:
    """How many bad images a split may have: `max_share` of it but at least five, or none if `max_share` is 0."""
    return max(int(max_share * samples), _ALWAYS_TOLERATED) if max_share else 0
