"""Works out the ranks, CPUs and memory that a job asks Slurm for, and refuses GPUs that it would leave idle."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from kilonet.backends.cuda.feeder import PINNED_SLOTS
from kilonet.backends.selection import DeviceName
from kilonet.backends.target import cpu_dtype, cpu_target
from kilonet.config.catalog import shipped_recipes
from kilonet.config.recipe import Precision, Recipe
from kilonet.errors import InputError
from kilonet.formats.snapshot import Snapshot
from kilonet.graph.tensor import ceil_div, round_up
from kilonet.host.formatting import counted
from kilonet.models.lookup import load_blueprint
from kilonet.runtime.costs import StepCosts
from kilonet_workers.data.discovery import DataSet
from kilonet_workers.data.loading.loader import row_bytes, shared_bytes
from kilonet_workers.data.staging import MAX_MEMORY_SHARE, MEMORY
from kilonet_workers.distributed.job import default_workers
from kilonet_workers.run.saving import checkpoint_bytes
from kilonet_workers.slurm.site import Site

_MB = 1 << 20
_RANK_BYTES = 600 * _MB  # Python, MPI, and numba while it compiles
_LOADER_BYTES = 250 * _MB  # a loader process, with its read-ahead and one large image
_CUDA_BYTES = 3072 * _MB  # the host memory of CUDA's libraries
_STATE_COPIES = 4  # at start-up a rank holds the checkpoint as it was read, broadcast and flattened
_INDEX_COPIES = 4  # the data set's index is broadcast too, and is also sorted and shuffled
_IMAGENET_INDEX_BYTES = 80 * _MB
_MARGIN = 1.25
_SINFO_TIMEOUT_S = 20


@dataclass(frozen=True)
class Allocation:
    """The resources of one job: the site's settings, with defaults filled in, for a number of nodes and a --device."""

    site: Site
    nodes: int
    device: str

    @property
    def gpus_per_node(self) -> int:
        return self.site.gpu_count(self.nodes)

    @property
    def ranks_per_node(self) -> int:
        return self.site.given_ranks_per_node or self.gpus_per_node or 1

    @property
    def cpus_per_rank(self) -> int | None:
        """None leaves it to Slurm, whose default of 1 would starve a GPU's data loader. So with GPUs it is 8."""
        return self.site.cpus_per_rank or (8 if self.gpus_per_node else None)

    @property
    def is_on_host(self) -> bool:
        """Whether the job will compute on CPUs, and not on GPUs."""
        if self.device == DeviceName.AUTO:
            return not self.gpus_per_node
        return self.device in (DeviceName.CPU, DeviceName.EMULATOR)

    def check_gpus_are_used(self, recipe: Recipe, *, may_change_recipe: bool) -> None:
        """Refuses a job that would leave a GPU idle. With `may_change_recipe`, it suggests other recipes too."""
        per_node, total = self.gpus_per_node, self.nodes * self.gpus_per_node
        names_one_gpu = ":" in self.device
        if per_node and (self.is_on_host or (per_node > 1 and names_one_gpu)):
            raise InputError(
                f"--device {self.device} would leave GPUs idle, as each node has {per_node}; "
                "leave it out, or ask for fewer"
            )
        if self.ranks_per_node < per_node:
            idle = per_node - self.ranks_per_node
            raise InputError(
                f"ranks_per_node: a rank uses one GPU, so {idle} of each node's {per_node} would be idle; leave it out"
            )
        if (count := recipe.micro_batches) < total:
            remedies = list(_recipes_that_fill(recipe, total)) if may_change_recipe else []
            if count >= per_node:
                remedies.append(f"--nodes {count // per_node}")
            else:
                remedies.append(f"--nodes 1 --gpus-per-node {count}")
            raise InputError(
                f"a batch of {recipe.batch:,} is {counted(count, 'micro-batch', 'micro-batches')} of "
                f"{recipe.micro_batch}, and each GPU needs at least one, so {total - count} of the {total} GPUs would "
                f"be idle. Give {'; or '.join(remedies)}"
            )

    def uneven_load_warning(self, recipe: Recipe) -> str | None:
        """A warning if some GPUs would get more micro-batches than others."""
        total, count = self.nodes * self.gpus_per_node, recipe.micro_batches
        if not total or count % total == 0:
            return None
        waiting = 1 - count / round_up(count, total)
        return f"{count} micro-batches do not divide among {total} GPUs, which will wait for {waiting:.0%} of the time"

    def memory_mb(
        self, start: Snapshot, precision: Precision, data: DataSet | None, workers: int | None, stage: str | None
    ) -> int:
        """Estimates the host memory that one node needs, in MiB. Without `data`, it assumes ImageNet's size."""
        recipe, on_cpu = start.recipe, cpu_target(cpu_dtype(precision))
        splits = (data.train, data.validation) if data else ()
        if workers is None:
            workers = default_workers(self.cpus_per_rank or 1, self.is_on_host)
        index_bytes = sum(array.nbytes for split in splits for array in split.samples) or _IMAGENET_INDEX_BYTES
        image_bytes = row_bytes(recipe.crops, gpu_transforms=not self.is_on_host)
        rank_bytes = (
            _RANK_BYTES
            + (StepCosts(start.network, recipe, on_cpu).memory_bytes if self.is_on_host else _CUDA_BYTES)
            + _STATE_COPIES * checkpoint_bytes(start)
            + _INDEX_COPIES * index_bytes
            + shared_bytes(recipe.micro_batch, image_bytes)
            + (0 if self.is_on_host else PINNED_SLOTS * recipe.micro_batch * image_bytes)
            + min(workers, recipe.micro_batch) * _LOADER_BYTES
        )
        node_bytes = _MARGIN * self.ranks_per_node * rank_bytes
        if stage == MEMORY or Path(stage or "").is_relative_to("/dev/shm"):
            if not data:
                raise InputError(f"--stage {stage}: takes memory for data that was not looked at; give --mem")
            sizes = {path: stamp[0] for split in splits for path, stamp in split.stamps.items()}
            node_bytes += sum(sizes.values()) / MAX_MEMORY_SHARE
        return round_up(ceil_div(int(node_bytes), _MB), 256)

    def mem_option(self, needed_mb: int) -> str | None:
        """The value of sbatch's --mem: the site's `mem`, or else the estimate. None leaves the option out."""
        if self.site.mem or self.site.sets_memory:
            return None if self.site.mem in (None, "default") else self.site.mem
        largest_mb = self._largest_node_mb()
        if largest_mb == 1:  # Slurm's default: this cluster does not count memory, and refuses any request for it
            return None
        if largest_mb and needed_mb > largest_mb:
            raise InputError(
                f"the job needs about {decimal(needed_mb * _MB)} on each node, and no node has more than "
                f"{decimal(largest_mb * _MB)}. Lower --workers or micro_batch, stage to a disk, or give --mem 0 to try "
                "with all of a node's memory"
            )
        has_whole_nodes = self.site.sbatch_value("--exclusive") == ""
        return "0" if has_whole_nodes else f"{needed_mb}M"  # 0 asks for all of a node's memory

    def _largest_node_mb(self) -> int | None:
        """The memory of the partition's largest node, in MiB. None if Slurm cannot be asked from here."""
        partition = [f"--partition={self.site.partition}"] if self.site.partition else []
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["sinfo", "--noheader", "--exact", "--format=%m", *partition]
            output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_SINFO_TIMEOUT_S)
            return max(map(int, output.split()))
        return None


def _recipes_that_fill(recipe: Recipe, gpus: int) -> Iterator[str]:
    """Suggests a smaller micro-batch, and shipped recipes for the same model, that give every GPU a micro-batch.

    A larger batch needs a warm-up and a learning rate to match, so it is suggested only as part of a whole recipe.
    """
    sizes = [size for size in range(min(recipe.batch // gpus, recipe.micro_batch), 1, -1) if recipe.batch % size == 0]
    if sizes:
        size = next((size for size in sizes if recipe.batch // size % gpus == 0), sizes[0])
        yield f"micro_batch={size}, which keeps the batch, though batch norm then sees {size} images at a time"
    for name in sorted(shipped_recipes()):
        other = load_blueprint(name).recipe
        if other.model == recipe.model and other.micro_batches % gpus == 0 and other.warmup_steps(1000):
            yield f"the recipe {name}, whose batch of {other.batch:,} comes with its warm-up"
