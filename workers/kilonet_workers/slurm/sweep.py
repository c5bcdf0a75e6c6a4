"""Parses --sweep into the runs of a job array, which varies one recipe key."""

import re
from pathlib import Path
from typing import NamedTuple, cast

import yaml

from kilonet.config.documents import parse_document
from kilonet.errors import InputError

# Slurm's default limit on the size of a job array.
MAX_RUNS = 1000


class SweptRun(NamedTuple):
    """One task of the job array: its KEY=VALUE override, and its run directory."""

    override: str
    path: Path


def swept_runs(sweep: str, out: Path) -> list[SweptRun]:
    """Parses KEY=VALUE,VALUE. Each run gets a folder under `out`, named after its override."""
    key, _, listed = (part.strip() for part in sweep.partition("="))
    text = f"[{listed}]"  # so that YAML tells the commas between values from those inside one
    content = parse_document(text, f"--sweep {key}").content
    if not key or not content or not isinstance(content, list):
        raise InputError(f"--sweep {sweep}: should be KEY=VALUE,VALUE, such as optimizer.lr=0.05,0.1")
    values = cast(yaml.SequenceNode, yaml.compose(text)).value
    overrides = [f"{key}={text[node.start_mark.index : node.end_mark.index]}" for node in values]
    if len(overrides) > MAX_RUNS:
        raise InputError(f"--sweep {key}: has {len(overrides)} values, and the limit is {MAX_RUNS}")
    runs: dict[Path, SweptRun] = {}
    for override in overrides:
        path = out / re.sub(r"[^\w.=+-]+", "_", override).strip("_")
        if path in runs:
            raise InputError(f"--sweep: {runs[path].override} and {override} would both write to {path}")
        runs[path] = SweptRun(override, path)
    return list(runs.values())
