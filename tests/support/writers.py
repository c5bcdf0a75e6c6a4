"""Stands in for a job that was killed or suspended in the middle of its files."""

from contextlib import ExitStack, contextmanager

import pytest

from kilonet.formats.files import open_atomically
from kilonet.host.storage_faults import StorageError


@contextmanager
def suspended_writers(*paths):
    """Begins each file. The block must remove what was begun, so that no writer can finish when it wakes."""
    writers = [ExitStack() for _ in paths]
    for writer, path in zip(writers, paths, strict=True):
        writer.enter_context(open_atomically(path)).write(b"stale")
    yield
    for writer in writers:
        with pytest.raises(StorageError, match="was removed by another process"):
            writer.close()
