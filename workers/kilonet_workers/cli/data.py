"""The `kilonet data` commands: check, pack and fetch."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, cast, get_args

import typer
from rich.filesize import decimal

from kilonet.errors import InputError, suggestion
from kilonet.host.formatting import counted
from kilonet.images.preprocessing import Decoding
from kilonet_workers.cli import options
from kilonet_workers.cli.ranks import join_job
from kilonet_workers.cli.terminal import complain, say
from kilonet_workers.data.ambiguity import first_few
from kilonet_workers.data.discovery import open_splits
from kilonet_workers.data.duplicates import MAX_LEAKED_SHARE
from kilonet_workers.data.label_sets import describe_label_counts
from kilonet_workers.data.loading.pool import open_pool
from kilonet_workers.data.preparing import check as checking
from kilonet_workers.data.preparing import fetch as fetching
from kilonet_workers.data.preparing import pack as packing
from kilonet_workers.data.split import Split
from kilonet_workers.data.unused_files import UnusedFiles
from kilonet_workers.distributed.launch import refuse_launcher

app = typer.Typer(no_args_is_help=True, help="Fetch, check and pack data sets.", rich_markup_mode=None)

_MAX_LISTED = 20

Processes = Annotated[
    int | None, typer.Option("--workers", min=0, help="Processes for each rank; by default one for each core.")
]


@app.command()
def check(
    path: options.DataArgument, val: options.Val = None, workers: Processes = None, as_json: options.Json = False
) -> None:
    """Rebuild the index, decode every image, and report classes, sizes, and unused, bad or duplicate files."""
    refuse_launcher("data check")
    with join_job(None) as job:
        splits, unused, no_validation = open_splits(path, val, rebuild=True)
        _warn(splits.values())
        with open_pool(job, workers) as pool:
            report = checking.check(splits, pool)
    if as_json:
        options.print_json(asdict(report) | {"bad": list(report.problems), "unused": unused.counts})
    else:
        for line in _report_lines(report, unused, no_validation, is_val_named=bool(val)):
            say(line)
    for split in report.splits.values():
        if not split.kinds:
            raise InputError(f"{split.source}: none of its {split.images:,} images can be read")


@app.command()
def pack(
    path: options.DataArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an unfinished pack to resume.")],
    resize: Annotated[
        int | None, typer.Option(min=1, metavar="PIXELS", help="Shrink each image's shorter side to this.")
    ] = None,
    quality: Annotated[int, typer.Option(min=1, max=100, help="The JPEG quality of shrunk images.")] = 90,
    shard_images: Annotated[int, typer.Option(min=1, metavar="N", help="The most images in a shard.")] = 1000,
    decoding: Annotated[
        str | None, typer.Option(metavar="|".join(get_args(Decoding)), help="As the recipe key, for shrunk images.")
    ] = None,
    val: options.Val = None,
    ranks: options.Ranks = None,
    workers: Processes = None,
) -> None:
    """Write WebDataset shards with an index."""
    if decoding and decoding not in get_args(Decoding):
        raise InputError(f"--decoding: '{decoding}' is not known; {suggestion(decoding, get_args(Decoding))}")
    if decoding and not resize:
        raise InputError("--decoding: has no effect without --resize, as every byte is kept. Set the recipe's key")
    settings = packing.Settings(resize, quality, shard_images, cast(Decoding | None, decoding))
    with join_job(ranks) as job:
        splits, unused, _ = job.on_first(lambda: open_splits(path, val))
        if job.is_first:
            _warn(splits.values())
        with open_pool(job, workers) as pool:
            shards = packing.pack(job, splits, out, settings, pool)
        if job.is_first:
            say(f"packed {sum(map(len, splits.values())):,} images into {counted(shards, 'shard')} in {out}")
            if unused.counts:
                say(f"left out {unused}")


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help=", ".join([*fetching.DOWNLOADS, fetching.IMAGENET]))],
    out: Annotated[Path, typer.Option(metavar="FOLDER")] = Path("data"),
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Another server's folder with the same files.")
    ] = None,
) -> None:
    """Download Imagenette, or say where to get ImageNet."""
    if name.lower().startswith((f"{fetching.IMAGENET}-", "ilsvrc")) or name.lower() == fetching.IMAGENET:
        print(fetching.IMAGENET_ADVICE)
        return
    path = fetching.fetch(name, out, mirror)
    say(f"{path} has the right checksum. Train on it as it is:")
    say(f"kilonet train imagenette-64 --data {shlex.quote(str(path))} --out runs/imagenette")


def _warn(splits: Iterable[Split]) -> None:
    for warning in dict.fromkeys(warning for split in splits for warning in split.warnings):
        complain(f"warning: {warning}")


def _report_lines(
    report: checking.Report, unused: UnusedFiles, no_validation: Sequence[str], is_val_named: bool
) -> Iterator[str]:
    """The lines of `data check`'s report."""
    yield f"{len(report.classes):,} classes: {first_few(report.classes, 10)}"
    for name, split in report.splits.items():
        counts = sorted((count, label) for label, count in split.per_class.items() if count)
        (fewest, smallest), (most, largest) = counts[0], counts[-1]
        yield ""
        yield f"{name}: {split.images:,} images, {decimal(split.bytes)}, as {split.form} in {split.source}"
        yield f"  labels from {split.labels}"
        if split.labels_per_image:
            yield f"  {describe_label_counts(split.labels_per_image)}"
        yield (
            f"  classes have {fewest:,} ({smallest}) to {most:,} ({largest}) images, "
            f"an imbalance of {split.imbalance:.2f}"
        )
        if empty := [label for label, count in split.per_class.items() if not count]:
            yield f"  classes without images: {first_few(empty, 10)}"
        for side, sizes in (("width", split.width), ("height", split.height)):
            if sizes:
                yield f"  {side} {sizes.least:,} to {sizes.most:,}, median {sizes.median:,}"
        yield "  " + ", ".join(f"{count:,} {kind}" for kind, count in split.kinds.items())
    if no_validation:
        yield from ("", no_validation[0], *(f"  {line}" for line in no_validation[1:]))
    yield from ("", f"unused: {unused}")
    yield from _titled_list("bad files", [f"{file}: {problem}" for file, problem in report.problems.items()])
    if len(report.splits) == 2:
        yield from _titled_list("files in both splits", [f"{val} is {train}" for train, val in report.in_both_splits])
        if len(report.in_both_splits) > MAX_LEAKED_SHARE * report.splits["val"].images and not is_val_named:
            yield "That is more than a tenth of the validation split, so train will accept it only with --val."


def _titled_list(title: str, lines: list[str]) -> Iterator[str]:
    yield ""
    yield f"{title}: {len(lines) or 'none'}"
    yield from (f"  {line}" for line in lines[:_MAX_LISTED])
    if len(lines) > _MAX_LISTED:
        yield f"  and {len(lines) - _MAX_LISTED:,} more, which --json lists"
