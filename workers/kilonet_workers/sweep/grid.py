"""Parses the --sweep options into the points of a grid, and names each point's folder."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from itertools import product
from typing import cast

import yaml

from kilonet.config.documents import parse_document
from kilonet.config.sources import split_override
from kilonet.errors import InputError

# Slurm's default limit on the size of a job array.
MAX_RUNS = 1000
_MAX_NAME_BYTES = 200

# One KEY=VALUE override for each swept key.
Point = tuple[str, ...]


def parse_grid(sweeps: Sequence[str], overrides: Sequence[str] = ()) -> dict[str, Point]:
    """Every combination of the values, by the name of its folder. The last key varies fastest.

    Each of `sweeps` is KEY=VALUE,VALUE. `overrides` are those that all points share.
    """
    fixed = {split_override(override)[0] for override in overrides}
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, values = _parse_axis(sweep)
        if key in axes:
            raise InputError(f"--sweep {key}: is given twice; list all its values in one --sweep")
        if key in fixed:
            raise InputError(f"--sweep {key}: is also set for all runs by {key}=...; leave one of them out")
        axes[key] = [f"{key}={value}" for value in values]
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"--sweep: makes {count:,} runs, and the limit is {MAX_RUNS:,}")
    return {_folder_name(point): point for point in product(*axes.values())}


def _parse_axis(sweep: str) -> tuple[str, list[str]]:
    key, _, listed = (part.strip() for part in sweep.partition("="))
    text = f"[{listed}]"  # so that YAML tells the commas between values from those inside one
    usage = "should be KEY=VALUE,VALUE, such as optimizer.lr=0.05,0.1"
    try:
        values = parse_document(text, "the values").content
    except InputError as error:
        raise InputError(f"--sweep {sweep}: {usage}, or with brackets around each list ({error})") from None
    if not key or not values or not isinstance(values, list):
        raise InputError(f"--sweep {sweep}: {usage}")
    if len(values) > MAX_RUNS:
        raise InputError(f"--sweep {key}: has {len(values):,} values, and the limit is {MAX_RUNS:,}")
    nodes = cast(yaml.SequenceNode, yaml.compose(text)).value
    texts = [text[node.start_mark.index : node.end_mark.index] for node in nodes]
    names = [_folder_name((f"{key}={own}",)) for own in texts]
    for index, (value, name) in enumerate(zip(values, names, strict=True)):
        if (first := names.index(name)) < index:
            raise InputError(f"--sweep {key}: {texts[first]} and {texts[index]} would both write to {name}")
        if (first := values.index(value)) < index:
            raise InputError(f"--sweep {key}: {texts[first]} and {texts[index]} are the same value; leave one out")
    return key, texts


def _folder_name(point: Point) -> str:
    """Such as optimizer.lr=0.1,seed=2, in whichever order the keys were given."""
    name = ",".join(sorted(re.sub(r"[^\w.=+-]+", "_", override).strip("_") for override in point))
    if len(encoded := os.fsencode(name)) <= _MAX_NAME_BYTES:
        return name
    return f"{encoded[:_MAX_NAME_BYTES].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"
