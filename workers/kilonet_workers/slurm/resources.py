"""What a job asks Slurm for: no GPU that it would leave idle, and the memory that it needs."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from kilonet.backends.selection import DeviceName
from kilonet.backends.target import cpu_target
from kilonet.config.catalog import shipped_recipes
from kilonet.config.recipe import Recipe
from kilonet.errors import InputError
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import ceil_div, round_up
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import Budget
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.loader import shared_bytes
from kilonet_workers.data.staging import MEMORY, MOST_OF_MEMORY
from kilonet_workers.distributed.job import default_workers
from kilonet_workers.run.saving import checkpoint_bytes
from kilonet_workers.slurm.site import Site

_MB = 1 << 20
# Python, MPI and numba while it compiles; a loader with its read-ahead and a large image; a GPU's libraries.
_RANK_BYTES, _LOADER_BYTES, _CUDA_BYTES = 600 * _MB, 250 * _MB, 3072 * _MB
# A start holds the state as it was read, broadcast and laid out. An index is also sorted and shuffled.
_STATE_COPIES, _INDEX_COPIES = 4, 4
_IMAGENET_INDEX_BYTES = 80 * _MB
_MARGIN = 1.25
_SINFO_S = 20


@dataclass(frozen=True)
class Allocation:
    site: Site
    nodes: int
    device: str

    @property
    def gpus_per_node(self) -> int:
        return self.site.gpu_count(self.nodes)

    @property
    def ranks_per_node(self) -> int:
        return self.site.own_ranks_per_node or self.gpus_per_node or 1

    @property
    def cpus_per_rank(self) -> int | None:
        """Slurm's default of one would starve a GPU's loader."""
        return self.site.cpus_per_rank or (8 if self.gpus_per_node else None)

    @property
    def is_on_host(self) -> bool:
        return self.device in (DeviceName.CPU, DeviceName.EMULATOR) or (
            self.device == DeviceName.AUTO and not self.gpus_per_node
        )

    def check_gpus_are_used(self, recipe: Recipe, *, may_change_recipe: bool) -> None:
        each, total = self.gpus_per_node, self.nodes * self.gpus_per_node
        if each and (self.is_on_host or (each > 1 and ":" in self.device)):
            raise InputError(
                f"--device {self.device} would leave GPUs idle, of {each} a node; leave it out, or ask for fewer"
            )
        if self.ranks_per_node < each:
            idle = each - self.ranks_per_node
            raise InputError(
                f"ranks_per_node: a rank uses one GPU, so {idle} of each node's {each} would be idle; leave it out"
            )
        if (count := recipe.micro_batches) < total:
            fewer = f"--nodes {count // each}" if count >= each else f"--nodes 1 --gpus-per-node {count}"
            remedies = [*(_ways_to_fill(recipe, total) if may_change_recipe else ()), fewer]
            raise InputError(
                f"a batch of {recipe.batch:,} is {count} of micro_batch={recipe.micro_batch}, and a GPU takes whole "
                f"ones, so {total - count} of the {total} GPUs would be idle. Give {'; or '.join(remedies)}"
            )

    def uneven_share(self, recipe: Recipe) -> str | None:
        total, count = self.nodes * self.gpus_per_node, recipe.micro_batches
        if not total or count % total == 0:
            return None
        waiting = 1 - count / round_up(count, total)
        return f"{count} micro-batches do not divide among {total} GPUs, which will wait for {waiting:.0%} of the time"

    def memory_mb(self, start: Snapshot, data: DataSet | None, workers: int | None, stage: str | None) -> int:
        """An estimate for one node. Without the data, it is taken to be ImageNet."""
        recipe, splits = start.recipe, (data.train, data.validation) if data else ()
        if workers is None:
            workers = default_workers(self.cpus_per_rank or 1, self.is_on_host)
        index_bytes = sum(array.nbytes for split in splits for array in split.samples) or _IMAGENET_INDEX_BYTES
        rank_bytes = (
            _RANK_BYTES
            + (Budget(start.network, recipe, cpu_target()).memory_bytes if self.is_on_host else _CUDA_BYTES)
            + _STATE_COPIES * checkpoint_bytes(start)
            + _INDEX_COPIES * index_bytes
            + shared_bytes(recipe.micro_batch, recipe.image_bytes)
            + min(workers, recipe.micro_batch) * _LOADER_BYTES
        )
        node_bytes = _MARGIN * self.ranks_per_node * rank_bytes
        if stage == MEMORY or Path(stage or "").is_relative_to("/dev/shm"):
            if not data:
                raise InputError(f"--stage {stage}: takes memory for data that was not looked at; give --mem")
            sizes = {path: stamp[0] for split in splits for path, stamp in split.stamps.items()}
            node_bytes += sum(sizes.values()) / MOST_OF_MEMORY
        return round_up(ceil_div(int(node_bytes), _MB), 256)

    def mem_option(self, needed_mb: int) -> str | None:
        """The value of sbatch's --mem, unless the site file has had its say."""
        if self.site.mem or self.site.sets_memory:
            return None if self.site.mem in (None, "default") else self.site.mem
        largest_mb = self._largest_node_mb()
        if largest_mb == 1:  # Slurm's default: this cluster does not count memory, and refuses any request for it
            return None
        if largest_mb and needed_mb > largest_mb:
            raise InputError(
                f"the job needs about {decimal(needed_mb * _MB)} a node, and none has over {decimal(largest_mb * _MB)}. "
                "Lower --workers or micro_batch, stage to a disk, or give --mem 0 to try with all there is"
            )
        return "0" if self.site.sbatch_value("--exclusive") == "" else f"{needed_mb}M"

    def _largest_node_mb(self) -> int | None:
        """None if Slurm cannot be asked from here."""
        partition = [f"--partition={self.site.partition}"] if self.site.partition else []
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["sinfo", "--noheader", "--exact", "--format=%m", *partition]
            return max(map(int, subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_SINFO_S).split()))
        return None


def _ways_to_fill(recipe: Recipe, gpus: int) -> Iterator[str]:
    """A larger batch needs a warm-up and a rate to match, so it is offered only as a whole recipe."""
    sizes = [size for size in range(min(recipe.batch // gpus, recipe.micro_batch), 1, -1) if recipe.batch % size == 0]
    if sizes:
        size = next((size for size in sizes if recipe.batch // size % gpus == 0), sizes[0])
        yield f"micro_batch={size}, which keeps the batch, though batch norm then sees {size} images at a time"
    for name in sorted(shipped_recipes()):
        other = load_blueprint(name).recipe
        if other.model == recipe.model and other.micro_batches % gpus == 0 and other.warmup_steps(1000):
            yield f"the recipe {name}, whose batch of {other.batch:,} comes with its warm-up"
