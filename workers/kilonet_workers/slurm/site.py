"""A cluster's settings: the site file, with the command line on top."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from platformdirs import user_config_path
from pydantic import AfterValidator, BeforeValidator, Field

from kilonet.config.documents import MAX_BYTES, parse_document
from kilonet.config.section import Count, Section, Whole
from kilonet.errors import InputError, suggestion
from kilonet.host.text import read_limited

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_LIBRARIES = ("mpich", "openmpi", "cray", "intel")
_PLUGINS = ("pmi2", "pmix", "cray_shasta")
# YAML would make numbers of an account 123456, a variable 010 and a module 1.10.
_TEXT_KEYS = ("partition", "account", "time", "gpus_per_node", "mem", "modules", "environment")
_GPUS = re.compile(r"(?:[\w.-]+:)?(\d{1,4})", re.ASCII)


def seconds_in(time: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(time)
    if match is None:
        raise ValueError("should be minutes, H:MM:SS or D-HH:MM")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))


def _time(text: str) -> str:
    seconds_in(text)
    return text


def _gpus(text: str) -> str:
    if not _GPUS.fullmatch(text):
        raise ValueError("should be a number, or a type and a number such as a100:4")
    return text


def _memory(text: str) -> str:
    if text.lower() == "default":
        return "default"
    if not (size := re.fullmatch(r"(\d+) ?([KMGT]?)(I?B)?", text.upper(), re.ASCII)) or (size[3] and not size[2]):
        raise ValueError("should be a size such as 64G, 0 for all of a node's, or default to leave it to Slurm")
    return size[1] + size[2]


def _count_in(request: str) -> int:
    """Of GPUs, in Slurm's forms: 4, a100:4, a100 and a100:2,v100:2."""
    counts = (own.rpartition(":")[2] for own in request.split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("should be one line of text")
    return text


def _long_option(text: str) -> str:
    if not re.fullmatch(r"--[a-z-]+(=.*)?", text):
        raise ValueError("should be --option or --option=value")
    if text.partition("=")[0] in ("--nodes", "--ntasks"):
        raise ValueError("should leave the job's size to `kilonet slurm --nodes` and ranks_per_node")
    if text.startswith("--ntasks-per-node") and not re.fullmatch(r"--ntasks-per-node=[1-9]\d{0,5}", text):
        raise ValueError("should be --ntasks-per-node=NUMBER")
    return text


def _as_words(given: object) -> object:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _empty_as_text(given: object) -> object:
    return {name: "" if value is None else value for name, value in given.items()} if isinstance(given, dict) else given


def _variable_names(variables: dict[str, str]) -> dict[str, str]:
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"'{name}' cannot be the name of a variable")
    return variables


def _flavour(given: str) -> str:
    word = re.sub(r"^(cray|intel)-?mpi(ch)?$", r"\1", given.lower().replace(" ", ""))
    if word not in _LIBRARIES and re.sub(r"_v\d$", "", word) not in _PLUGINS:
        raise ValueError(suggestion(word, (*_LIBRARIES, *_PLUGINS)))
    return word


Line = Annotated[str, AfterValidator(_one_line)]


class Site(Section):
    partition: Line | None = None
    account: Line | None = None
    time: Annotated[str, AfterValidator(_time)] | None = None
    gpus_per_node: Annotated[str, AfterValidator(_gpus)] = "0"
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    mem: Annotated[str, AfterValidator(_memory)] | None = None
    mpi: Annotated[str, AfterValidator(_flavour)] | None = None
    modules: Annotated[tuple[Line, ...], BeforeValidator(_as_words)] = ()
    environment: Annotated[dict[str, str], BeforeValidator(_empty_as_text), AfterValidator(_variable_names)] = Field(
        default_factory=dict
    )
    sbatch: tuple[Annotated[Line, AfterValidator(_long_option)], ...] = ()
    warning_s: Annotated[Count, Field(le=65535)] = 120
    retries: Annotated[Whole, Field(ge=0, le=100)] = 2

    def sbatch_value(self, option: str) -> str | None:
        """Empty for one that has no value."""
        values = [value for name, _, value in (own.partition("=") for own in self.sbatch) if name == option]
        return values[-1] if values else None

    @property
    def own_ranks_per_node(self) -> int | None:
        in_sbatch = int(self.sbatch_value("--ntasks-per-node") or 0)
        if in_sbatch and self.ranks_per_node not in (None, in_sbatch):
            raise InputError(
                f"ranks_per_node is {self.ranks_per_node}, but sbatch has --ntasks-per-node={in_sbatch}; give one"
            )
        return self.ranks_per_node or in_sbatch or None

    @property
    def sets_memory(self) -> bool:
        found = [name for name in ("--mem", "--mem-per-cpu", "--mem-per-gpu") if self.sbatch_value(name) is not None]
        if found and self.mem:
            raise InputError(f"mem is {self.mem}, but the site's sbatch has {found[0]} too; give one")
        return bool(found)

    def gpus_in_sbatch(self, nodes: int) -> dict[str, int]:
        """For each node, by the option that asks for them."""
        resources = (re.sub("^gres[:/]", "", own) for own in (self.sbatch_value("--gres") or "").split(","))
        requests = {
            "--gres": (",".join(own for own in resources if own.partition(":")[0] == "gpu"), 1.0),
            "--gpus-per-node": (self.sbatch_value("--gpus-per-node"), 1.0),
            "--gpus-per-task": (
                self.sbatch_value("--gpus-per-task"),
                self.own_ranks_per_node or _count_in(self.gpus_per_node) or 1,
            ),
            "--gpus": (self.sbatch_value("--gpus"), 1 / nodes),
        }
        return {name: math.ceil(round(_count_in(text) * share, 6)) for name, (text, share) in requests.items() if text}

    def gpu_count(self, nodes: int) -> int:
        """Of a node, however they are asked for."""
        counts = {"gpus_per_node": count} if (count := _count_in(self.gpus_per_node)) else {}
        counts |= {f"the site's {name}": count for name, count in self.gpus_in_sbatch(nodes).items()}
        if len(set(counts.values())) > 1:
            asked = " and ".join(f"{name} for {count}" for name, count in counts.items())
            raise InputError(f"a node's GPUs are asked for twice, by {asked}; give one")
        return max(counts.values(), default=0)


def default_site_file() -> Path:
    return user_config_path("kilonet") / "site.yaml"


def load_site(path: Path | None, options: Mapping[str, object]) -> Site:
    """An option that is None was not given."""
    if path is None and default_site_file().exists():
        path = default_site_file()
    content = read_limited(path, MAX_BYTES, "a YAML file") if path else b""
    document, as_text = (parse_document(content, str(path or "command line"), as_text=way) for way in (False, True))
    if not isinstance(document.content, dict | None):
        raise InputError(f"{path}: should be a YAML mapping, with keys such as 'partition: gpu'")
    # A key left empty in the file takes its default too.
    written = {
        key: as_text.content.get(key, value) if key in _TEXT_KEYS else value
        for key, value in (document.content or {}).items()
        if value is not None
    }
    values = written | {key: value for key, value in options.items() if value is not None}
    document.origins |= {(key,): "command line" for key, value in options.items() if value is not None}
    return document.check(Site, values)
