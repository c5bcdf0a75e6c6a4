"""Searches for PyTorch's fastest settings on the CPU, so that kilonet is compared with PyTorch at its best."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from harness import run_json


class Setting(NamedTuple):
    flags: tuple[str, ...]  # for the PyTorch script
    variables: dict[str, str]  # for its environment


# glibc then keeps what PyTorch frees, so that it need not fault in each activation afresh at every step.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_TOP_PAD_": str(1 << 26)}
SETTINGS = {
    "kept memory": Setting((), _KEEP_FREED_MEMORY),
    "huge pages": Setting((), {"THP_MEM_ALLOC_ENABLE": "1"}),
    "N,C,H,W": Setting(("--contiguous",), {}),
    "compiled": Setting(("--compile", "default"), {}),
}


def run_with(names: Iterable[str], *command: object) -> dict[str, Any]:
    """Runs a PyTorch script with the named settings, and returns its JSON."""
    settings = [SETTINGS[name] for name in names]
    flags = [flag for setting in settings for flag in setting.flags]
    variables = {key: value for setting in settings for key, value in setting.variables.items()}
    return run_json(*command, *flags, variables=variables)


def find_fastest(candidates: Iterable[str], *command: object) -> tuple[list[str], list[dict[str, Any]]]:
    """Adds the settings one at a time, and keeps each that helps. Returns those kept, and every trial's result."""

    def trial(names: list[str]) -> dict[str, Any]:
        result, label = run_with(names, *command), ", ".join(names) or "channels-last and eager"
        print(f"  PyTorch, {label}: {result['images_per_s']:.1f} images/s, {result['peak_mb']:,.0f} MB", flush=True)
        return result

    kept: list[str] = []
    best = trial(kept)
    trials = [best]
    for name in candidates:
        result = trial([*kept, name])
        trials.append(result)
        if result["images_per_s"] > best["images_per_s"]:
            best, kept = result, [*kept, name]
    return kept, trials
