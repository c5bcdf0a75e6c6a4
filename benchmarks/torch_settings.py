"""The settings that PyTorch may try on the CPU, one after another, before it is compared."""

from collections.abc import Iterable
from typing import Any

from turns import run_json

# glibc then keeps what PyTorch frees, so that it need not fault in each activation afresh at every step.
_KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_TOP_PAD_": str(1 << 26)}
# Flags of the script, and variables.
CHANGES = {
    "kept memory": ((), _KEEPING_MEMORY),
    "huge pages": ((), {"THP_MEM_ALLOC_ENABLE": "1"}),
    "N,C,H,W": (("--contiguous",), {}),
    "compiled": (("--compile", "default"), {}),
}


def run_with(changes: Iterable[str], *command: object) -> dict[str, Any]:
    flags = [flag for change in changes for flag in CHANGES[change][0]]
    variables = {name: value for change in changes for name, value in CHANGES[change][1].items()}
    return run_json(*command, *flags, variables=variables)


def find_fastest(changes: Iterable[str], *command: object) -> tuple[list[str], list[dict[str, Any]]]:
    """The changes that helped, and every trial's result."""

    def trial(tried: list[str]) -> dict[str, Any]:
        result, name = run_with(tried, *command), ", ".join(tried) or "channels-last and eager"
        print(f"  PyTorch, {name}: {result['images_per_s']:.1f} images/s, {result['peak_mb']:,.0f} MB", flush=True)
        return result

    kept: list[str] = []
    trials = [best := trial(kept)]
    for change in changes:
        trials.append(result := trial([*kept, change]))
        if result["images_per_s"] > best["images_per_s"]:
            best, kept = result, [*kept, change]
    return kept, trials
