"""Shares work between threads. Shape alone fixes the pieces, so the bits do not depend on the thread count."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kilonet.backends.base import Call
from kilonet.graph.tensor import ceil_div

MAX_PIECES = 32
# About what L2 holds. A thread takes its piece in chunks of this size.
CHUNK_ELEMENTS = 1 << 17
# A smaller piece takes less time than waking a thread.
_MIN_PIECE_ELEMENTS = 1 << 17


def cut(extent: int, min_length: int, max_pieces: int = MAX_PIECES, multiple: int = 1) -> list[slice]:
    """Near-equal pieces. Their number is a power of two, so that common thread counts share them evenly."""
    pieces = 1 << (min(max(extent // max(min_length, multiple), 1), max_pieces).bit_length() - 1)
    starts = (ceil_div(extent, multiple) * index // pieces * multiple for index in range(pieces))
    return [slice(start, end) for start, end in pairwise([*starts, extent])]


def cut_rows(rows: int, row_elements: int, multiple: int = 1) -> list[slice]:
    """Pieces for a loop that does little with each element."""
    return cut(rows, _MIN_PIECE_ELEMENTS // row_elements, multiple=multiple)


def steps(span: slice, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, span.stop)) for start in range(span.start, span.stop, length))


class Chunk(NamedTuple):
    piece: int
    rows: slice
    upcoming: slice  # the rows that its thread takes next, if any


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._helpers = ThreadPoolExecutor(max(count - 1, 1), "kilonet-cpu")

    def thread_of(self, piece: int) -> int:
        return piece % self.count

    def in_chunks(
        self, pieces: Sequence[slice], length: int, calls_for: Callable[[Chunk], list[Call]]
    ) -> list[list[Call]]:
        """Each piece's calls, for `share`."""
        chunks = [list(steps(own, length)) for own in pieces] + [[slice(0, 0)]] * self.count
        calls: list[list[Call]] = [[] for _ in pieces]
        for piece, own in enumerate(calls):
            for rows, upcoming in pairwise([*chunks[piece], chunks[piece + self.count][0]]):
                own += calls_for(Chunk(piece, rows, upcoming))
        return calls

    def share(self, pieces: Sequence[Sequence[Call]]) -> Call:
        """One call that runs every piece. A piece's own calls run in order, on `thread_of` its index."""
        busy = min(self.count, len(pieces))
        shares = [[call for piece in pieces[thread :: self.count] for call in piece] for thread in range(busy)]
        return partial(_run_in_order, shares[0]) if busy == 1 else partial(self._run_shares, shares)

    def _run_shares(self, shares: list[list[Call]]) -> None:
        running = [self._helpers.submit(_run_in_order, share) for share in shares[1:]]
        try:
            _run_in_order(shares[0])
        finally:
            wait(running)
        for future in running:
            future.result()


def _run_in_order(calls: list[Call]) -> None:
    # A diverging run is reported by its loss, as on a GPU, and not by NumPy's warnings.
    with np.errstate(all="ignore"):
        for call in calls:
            call()
