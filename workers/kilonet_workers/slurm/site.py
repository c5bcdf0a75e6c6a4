"""Reads a cluster's settings from the site file and the command line. deploy/site.yaml is an example."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from platformdirs import user_config_path
from pydantic import AfterValidator, BeforeValidator, Field

from kilonet.config.documents import MAX_BYTES, parse_document
from kilonet.config.section import Count, Integer, Section
from kilonet.errors import InputError, suggestion
from kilonet.host.text import read_limited

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_LIBRARIES = ("mpich", "openmpi", "cray", "intel")
_PLUGINS = ("pmi2", "pmix", "cray_shasta")
# These are read as written. YAML would otherwise turn an account 123456, a value 010 or a module 1.10 into numbers.
_TEXT_KEYS = ("partition", "account", "time", "gpus_per_node", "mem", "modules", "environment")
_GPUS = re.compile(r"(?:[\w.-]+:)?(\d{1,4})", re.ASCII)


def seconds_in(time: str) -> int:
    """Parses a time limit in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(time)
    if match is None:
        raise ValueError("should be minutes, H:MM:SS or D-HH:MM")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))


def _check_time(text: str) -> str:
    seconds_in(text)
    return text


def _check_gpus(text: str) -> str:
    if not _GPUS.fullmatch(text):
        raise ValueError("should be a number, or a type and a number such as a100:4")
    return text


def _normalise_memory(text: str) -> str:
    if text.lower() == "default":
        return "default"
    size = re.fullmatch(r"(?P<number>\d+) ?(?:(?P<unit>[KMGT])(?:I?B)?)?", text.upper(), re.ASCII)
    if not size:
        raise ValueError("should be a size such as 64G, 0 for all of a node's, or default to leave it to Slurm")
    return size["number"] + (size["unit"] or "")


def _count_gpus(request: str) -> int:
    """The number of GPUs in a request of any of Slurm's forms: 4, a100:4, a100 and a100:2,v100:2."""
    counts = (entry.rpartition(":")[2] for entry in request.split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _check_one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("should be one line of text")
    return text


def _check_sbatch_option(text: str) -> str:
    if not re.fullmatch(r"--[a-z-]+(=.*)?", text):
        raise ValueError("should be --option or --option=value")
    if text.partition("=")[0] in ("--nodes", "--ntasks"):
        raise ValueError("should leave the job's size to `kilonet slurm --nodes` and ranks_per_node")
    if text.startswith("--ntasks-per-node") and not re.fullmatch(r"--ntasks-per-node=[1-9]\d{0,5}", text):
        raise ValueError("should be --ntasks-per-node=NUMBER")
    return text


def _split_words(given: object) -> object:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _none_as_empty(given: object) -> object:
    if not isinstance(given, dict):
        return given
    return {name: "" if value is None else value for name, value in given.items()}


def _check_variable_names(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"'{name}' cannot be the name of a variable")
    return variables


def _normalise_mpi(given: str) -> str:
    """Takes a library as people write it, such as "Open MPI" or "cray-mpich", or one of srun's plugins."""
    word = re.sub(r"^(cray|intel)-?mpi(ch)?$", r"\1", given.lower().replace(" ", ""))
    if word not in _LIBRARIES and re.sub(r"_v\d$", "", word) not in _PLUGINS:
        raise ValueError(suggestion(word, (*_LIBRARIES, *_PLUGINS)))
    return word


Line = Annotated[str, AfterValidator(_check_one_line)]
Variables = Annotated[dict[str, str], BeforeValidator(_none_as_empty), AfterValidator(_check_variable_names)]


class Site(Section):
    """The keys of the site file, which docs/clusters.md describes. `sbatch` lists further options for sbatch."""

    partition: Line | None = None
    account: Line | None = None
    time: Annotated[str, AfterValidator(_check_time)] | None = None
    gpus_per_node: Annotated[str, AfterValidator(_check_gpus)] = "0"
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    mem: Annotated[str, AfterValidator(_normalise_memory)] | None = None
    mpi: Annotated[str, AfterValidator(_normalise_mpi)] | None = None
    modules: Annotated[tuple[Line, ...], BeforeValidator(_split_words)] = ()
    environment: Variables = Field(default_factory=dict)
    sbatch: tuple[Annotated[Line, AfterValidator(_check_sbatch_option)], ...] = ()
    warning_s: Annotated[Count, Field(le=65535)] = 120
    retries: Annotated[Integer, Field(ge=0, le=100)] = 2

    def sbatch_value(self, option: str) -> str | None:
        """The last value of an option in `sbatch`. It is empty for a flag, and None if the option is not there."""
        for entry in reversed(self.sbatch):
            name, _, value = entry.partition("=")
            if name == option:
                return value
        return None

    @property
    def given_ranks_per_node(self) -> int | None:
        """The ranks per node that `ranks_per_node` or `sbatch` asks for, if either does."""
        in_sbatch = int(self.sbatch_value("--ntasks-per-node") or 0)
        if in_sbatch and self.ranks_per_node not in (None, in_sbatch):
            raise InputError(
                f"ranks_per_node is {self.ranks_per_node}, but sbatch has --ntasks-per-node={in_sbatch}; give one"
            )
        return self.ranks_per_node or in_sbatch or None

    @property
    def sets_memory(self) -> bool:
        """Whether `sbatch` has an option that asks for memory."""
        found = [name for name in ("--mem", "--mem-per-cpu", "--mem-per-gpu") if self.sbatch_value(name) is not None]
        if found and self.mem:
            raise InputError(f"mem is {self.mem}, but the site's sbatch has {found[0]} too; give one")
        return bool(found)

    def gpus_in_sbatch(self, nodes: int) -> dict[str, int]:
        """The GPUs per node that each option in `sbatch` asks for, by the option's name."""
        resources = [re.sub("^gres[:/]", "", entry) for entry in (self.sbatch_value("--gres") or "").split(",")]
        tasks_per_node = self.given_ranks_per_node or _count_gpus(self.gpus_per_node) or 1
        counts = {}
        if gpu_resources := [entry for entry in resources if entry.partition(":")[0] == "gpu"]:
            counts["--gres"] = sum(map(_count_gpus, gpu_resources))
        if per_node := self.sbatch_value("--gpus-per-node"):
            counts["--gpus-per-node"] = _count_gpus(per_node)
        if per_task := self.sbatch_value("--gpus-per-task"):
            counts["--gpus-per-task"] = _count_gpus(per_task) * tasks_per_node
        if total := self.sbatch_value("--gpus"):
            counts["--gpus"] = math.ceil(_count_gpus(total) / nodes)
        return counts

    def gpu_count(self, nodes: int) -> int:
        """The GPUs per node, whether `gpus_per_node` or `sbatch` asks for them. Refuses requests that disagree."""
        counts = {"gpus_per_node": count} if (count := _count_gpus(self.gpus_per_node)) else {}
        counts |= {f"the site's {name}": count for name, count in self.gpus_in_sbatch(nodes).items()}
        if len(set(counts.values())) > 1:
            asked = " and ".join(f"{name} for {count}" for name, count in counts.items())
            raise InputError(f"a node's GPUs are asked for twice, by {asked}; give one")
        return max(counts.values(), default=0)


def default_site_file() -> Path:
    return user_config_path("kilonet") / "site.yaml"


def load_site(path: Path | None, options: Mapping[str, object]) -> Site:
    """Reads the site file, or the default one if it exists, and overrides it with the `options` that are not None."""
    if path is None and default_site_file().exists():
        path = default_site_file()
    content = read_limited(path, MAX_BYTES, "a YAML file") if path else b""
    origin = str(path or "command line")
    document = parse_document(content, origin)
    as_text = parse_document(content, origin, as_text=True)
    if not isinstance(document.content, dict | None):
        raise InputError(f"{path}: should be a YAML mapping, with keys such as 'partition: gpu'")
    # A key left empty in the file takes its default too.
    written = {
        key: as_text.content.get(key, value) if key in _TEXT_KEYS else value
        for key, value in (document.content or {}).items()
        if value is not None
    }
    given = {key: value for key, value in options.items() if value is not None}
    document.origins |= {(key,): "command line" for key in given}
    return document.check(Site, written | given)
