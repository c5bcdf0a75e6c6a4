"""A cluster's settings: the site file, with the command line on top."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from kilonet.config.documents import Document, read_document
from kilonet.errors import InputError, suggestion
from kilonet.section import Count, Section, Whole
from kilonet_workers.launch import srun_plugin

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_LIBRARIES = ("mpich", "openmpi")
_PLUGINS = ("pmi2", "pmix", "cray_shasta")


def seconds_in(time: str) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(time)
    if match is None:
        raise ValueError("should be minutes, H:MM:SS or D-HH:MM")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(unit * int(part or 0) for unit, part in zip(units, parts, strict=True))


def _time(value: object) -> str:
    seconds_in(str(value))
    return str(value)


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("should be one line of text")
    return text


def _long_option(text: str) -> str:
    if not re.fullmatch(r"--[a-z-]+(=.*)?", text):
        raise ValueError("should be --option or --option=value")
    return text


def _as_words(given: object) -> object:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _variable_names(variables: dict[str, str | int]) -> dict[str, str | int]:
    for name in variables:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"'{name}' cannot be the name of a variable")
    return variables


def _plugin(flavour: str) -> str:
    word = flavour.lower().replace(" ", "")
    if word in _LIBRARIES:
        return srun_plugin(word)
    if re.sub(r"_v\d$", "", word) not in _PLUGINS:
        raise ValueError(suggestion(word, (*_LIBRARIES, *_PLUGINS)))
    return word


Line = Annotated[str, AfterValidator(_one_line)]


class Site(Section):
    partition: Line | None = None
    account: Line | None = None
    time: Annotated[str, BeforeValidator(_time)] | None = None
    gpus_per_node: Annotated[Whole, Field(ge=0)] = 0
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    mpi: Annotated[str, AfterValidator(_plugin)] | None = None
    modules: Annotated[tuple[Line, ...], BeforeValidator(_as_words)] = ()
    environment: Annotated[dict[str, str | StrictInt], AfterValidator(_variable_names)] = Field(default_factory=dict)
    sbatch: tuple[Annotated[Line, AfterValidator(_long_option)], ...] = ()
    warning_s: Annotated[Count, Field(le=65535)] = 120
    retries: Annotated[Whole, Field(ge=0, le=100)] = 2


def default_site_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kilonet" / "site.yaml"


def load_site(path: Path | None, options: Mapping[str, object]) -> Site:
    """An option that is None was not given."""
    if path is None and default_site_file().exists():
        path = default_site_file()
    document = read_document(path) if path else Document("command line", None)
    if not isinstance(document.content, dict | None):
        raise InputError(f"{path}: should be a YAML mapping, with keys such as 'partition: gpu'")
    # A key left empty in the file takes its default too.
    values = {
        key: value for source in (document.content or {}, options) for key, value in source.items() if value is not None
    }
    document.origins |= {(key,): "command line" for key, value in options.items() if value is not None}
    return document.check(Site, values)
