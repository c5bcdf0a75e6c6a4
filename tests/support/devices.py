"""Backends for tests that also run on a GPU."""

import pytest

from kilonet.backends.cuda.gpu.discovery import find_gpus
from kilonet.backends.selection import open_backend


def open_or_skip(device, precision):
    if device == "cuda":
        found = find_gpus()
        if not found.gpus:
            pytest.skip(f"needs a GPU: {found.problem}")
        if precision == "bf16" and found.gpus[0].capability < 80:
            pytest.skip("needs a GPU of sm_80 or later")
    return open_backend(device, precision)
