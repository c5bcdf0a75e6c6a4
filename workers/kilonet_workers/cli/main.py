"""The command's entry point."""

import atexit
import gc
import os

from kilonet_workers.cli.streams import fill_closed_streams
from kilonet_workers.distributed.supervision import signals


def main() -> None:
    # The imports take about a second, in which a scheduler's warning would otherwise kill the rank.
    signals.hold()
    fill_closed_streams()
    # Collecting among the libraries' many lasting objects, during imports and at exit, takes a quarter of a short run.
    gc.set_threshold(0)
    atexit.register(gc.freeze)
    # kilonet uses no BLAS, and NumPy's would start a spinning thread for each core in every rank.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from kilonet_workers.cli.app import run

    gc.freeze()
    gc.set_threshold(100_000)
    run()
