"""Ranks runs by their best validation score, with one row for those that differ only in their seed."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kilonet.config.recipe import Recipe
from kilonet_workers.monitoring.status import RunHeader, Status, read_run_header
from kilonet_workers.run.differences import result_keys
from kilonet_workers.run.directory import RunDirectory, RunInfo

_NO_VALUE = "-"
_MAX_KEYS = 6


class Row(NamedTuple):
    """The runs of one setting. The fields are the keys of `ranking` in `kilonet status --json`."""

    rank: int | None  # None until one of the runs has finished
    keys: dict[str, object]  # its values of the keys in which the rows differ
    metric: str  # "top1" or "map"
    mean: float | None  # of the finished runs' scores, or until there is one, of the others' so far
    std: float | None  # the sample standard deviation, of two scores or more
    counted: list[str]  # the runs in the mean, the best first
    runs: list[str]


class Ranking(NamedTuple):
    """Runs that validate on the same images, the best first."""

    rows: list[Row]
    statuses: dict[str, Status]

    @property
    def metric_name(self) -> str:
        return "mAP" if self.rows[0].metric == "map" else "top-1"

    def table(self) -> list[list[str]]:
        """The headings, and then each row's cells."""
        differing = list(dict.fromkeys(key for row in self.rows for key in row.keys))
        keys = differing if len(differing) <= _MAX_KEYS else self._telling_keys(differing)
        left_out = f"({len(differing)} keys differ)" if keys != differing else ""
        lines = [["rank", *keys, f"best {self.metric_name}", "seeds", "best run", left_out]]
        for row in self.rows:
            values = (_shown(row.keys[key]) if key in row.keys else _NO_VALUE for key in keys)
            score = _NO_VALUE if row.mean is None else f"{row.mean:.2f}%"
            spread = "" if row.std is None else f" ± {row.std:.2f}"
            seeds = str(len(row.counted)) + f" of {len(row.runs)}" * (len(row.counted) < len(row.runs))
            best = (row.counted or row.runs)[0]
            lines.append([str(row.rank or _NO_VALUE), *values, score + spread, seeds, best, self._unfinished(row)])
        return lines

    def _telling_keys(self, keys: list[str]) -> list[str]:
        """Those that tell two rows apart which the earlier ones do not. Two unrelated recipes differ in dozens."""

        def distinct_rows(chosen: list[str]) -> int:
            return len({repr([row.keys.get(key) for key in chosen]) for row in self.rows})

        telling: list[str] = []
        for key in keys:
            if distinct_rows([*telling, key]) > distinct_rows(telling):
                telling.append(key)
        return telling

    def _unfinished(self, row: Row) -> str:
        states = Counter(self.statuses[run].state for run in row.runs)
        return ", ".join(f"{count} {state}" for state, count in states.items() if state != "finished")


class _Entry(NamedTuple):
    status: Status
    seed: int
    keys: dict[str, object]
    digests: tuple[str, str]  # of its network and its training images, which can differ under the same keys


def rankings(runs: Sequence[RunDirectory], statuses: Sequence[Status]) -> list[Ranking]:
    """One for each set of validation images on which two runs or more have a score. Others cannot be compared."""
    comparable = defaultdict[tuple[object, bool], list[_Entry]](list)
    data_paths: dict[str, str | None] = {}  # the same images keep one name, wherever each run found them
    for run, status in zip(runs, statuses, strict=True):
        header, info = read_run_header(run), run.info()
        if header.recipe:
            keys = _keys_of(header.recipe, info) | {"--data": data_paths.setdefault(header.training_set, info.data)}
            entry = _Entry(status, header.recipe.seed, keys, (header.network, header.training_set))
            comparable[_validated_on(header, run), header.recipe.multi_label].append(entry)
    return [
        _ranking(entries, "map" if is_multi_label else "top1")
        for (_, is_multi_label), entries in comparable.items()
        if sum(entry.status.score is not None for entry in entries) > 1
    ]


def _validated_on(header: RunHeader, run: RunDirectory) -> object:
    return header.validation_set or run.path  # the oldest runs do not say, so they are compared with no other


def deciding_keys(recipe: Recipe) -> dict[str, object]:
    """The keys that can change a run's score. Unlike `result_keys`, they name the model, the code and the teacher."""
    deciding = {*result_keys(recipe), "model", "callbacks"}
    return {key: value for key, value in recipe.active_keys().items() if {key, key.partition(".")[0]} & deciding}


def _keys_of(recipe: Recipe, info: RunInfo) -> dict[str, object]:
    """All that the user chose for a run and that can change its score, apart from the seed."""
    keys = {key: value for key, value in deciding_keys(recipe).items() if key != "seed"}
    return keys | {"--init": info.began and info.began.init, "--from": info.began and info.began.parent}


def _ranking(entries: list[_Entry], metric: str) -> Ranking:
    differing = _differing_keys(entries)
    settings, repeats = defaultdict[tuple[str, int], list[_Entry]](list), Counter[tuple[str, int]]()
    for entry in entries:
        # A second run with the same seed is no new sample, so it gets a row of its own.
        setting = json.dumps([entry.keys, entry.digests], sort_keys=True)
        repeats[setting, entry.seed] += 1
        settings[setting, repeats[setting, entry.seed]].append(entry)
    rows = [_row(members, differing, metric) for members in settings.values()]
    rows.sort(key=lambda row: (row.rank is None, row.mean is None, -(row.mean or 0)))
    means = [row.mean for row in rows]
    ranked = [row._replace(rank=row.rank and means.index(row.mean) + 1) for row in rows]  # a tie shares a rank
    return Ranking(ranked, {entry.status.run: entry.status for entry in entries})


def _differing_keys(entries: list[_Entry]) -> list[str]:
    """That a run lacks a key, as AdamW lacks `optimizer.momentum`, follows from another key, and is no difference.

    The exception is an argument of the model, whose default is not stored.
    """
    values = defaultdict[str, list[str]](list)
    for entry in entries:
        for key, value in entry.keys.items():
            values[key].append(json.dumps(value, sort_keys=True))
    differing = [
        key
        for key, found in values.items()
        if len(set(found)) > 1 or (key.startswith("model_args.") and len(found) < len(entries))
    ]
    # Unless it is set, gradient_bits follows from the optimiser.
    return [key for key in differing if key != "gradient_bits" or "optimizer.name" not in differing]


def _row(members: list[_Entry], differing: list[str], metric: str) -> Row:
    statuses = [member.status for member in members]
    finished = [status for status in statuses if status.state == "finished" and status.score is not None]
    scores = {status.run: status.score for status in finished or statuses if status.score is not None}
    return Row(
        rank=1 if finished else None,
        keys={key: members[0].keys[key] for key in differing if key in members[0].keys},
        metric=metric,
        mean=statistics.mean(scores.values()) if scores else None,
        std=statistics.stdev(scores.values()) if len(scores) > 1 else None,
        counted=sorted(scores, key=lambda run: -scores[run]),
        runs=[status.run for status in statuses],
    )


def _shown(value: object) -> str:
    """A value as the user would type it, with paths that start from the current folder."""
    if isinstance(value, list):
        is_model = any(isinstance(item, dict) for item in value)
        return f"{len(value)} layers" if is_model else f"[{','.join(map(_shown, value))}]"
    if isinstance(value, dict) and "nodes" in value:
        return "a stored graph"
    if isinstance(value, str):
        return value.removeprefix(f"{Path.cwd()}/")
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
