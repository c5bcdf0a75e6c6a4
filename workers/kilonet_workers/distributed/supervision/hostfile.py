"""A host file, in MPICH's form or Open MPI's, and the placement of ranks on its hosts."""

import re
from collections.abc import Mapping
from pathlib import Path

from kilonet.errors import InputError
from kilonet.host.text import numbered_lines, read_limited

_MAX_BYTES = 1 << 20
_MAX_HOSTS = 4096
# A name that began with a dash would be an option of ssh's.
_LINE = re.compile(
    r"((?:\w[\w.-]*@)?\w[\w.-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d{1,6}))?(?:\s+max[-_]slots=\d+)?", re.A | re.I
)


def read_hostfile(path: Path) -> dict[str, int | None]:
    """Each host's slots, or None if no line gives any. A host on several lines has their sum."""
    slots: dict[str, int] = {}
    is_counted = False
    for number, line in numbered_lines(read_limited(path, _MAX_BYTES, "a host file"), str(path)):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (found := _LINE.fullmatch(text)) or (count := int(found[2] or 1)) == 0:
            raise InputError(
                f"{path}, line {number}: should be HOST, HOST:SLOTS or HOST slots=SLOTS, not '{text[:80]}'"
            )
        user, at, host = found[1].rpartition("@")
        name = user + at + host.lower()
        is_counted |= bool(found[2]) or name in slots
        slots[name] = slots.get(name, 0) + count
    if not 0 < len(slots) <= _MAX_HOSTS:
        raise InputError(f"{path}: names {len(slots):,} hosts, and should name 1 to {_MAX_HOSTS:,}")
    return dict(slots) if is_counted else dict.fromkeys(slots)


def with_slots_for(hosts: Mapping[str, int | None], ranks: int | None, path: Path) -> dict[str, int]:
    """The slots of each host. Where the file gives none, the hosts share the ranks evenly.

    A host gets no more when another is lost, because it has no more GPUs.
    """
    share = -(-(ranks or 1) // len(hosts))
    slots = {name: count or share for name, count in hosts.items()}
    if ranks and ranks > (total := sum(slots.values())):
        raise InputError(f"-n {ranks}: {path} has only {total} slots; add some, or leave -n out to fill them all")
    return slots


def placed(slots: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Fills the hosts in turn, with as many of the ranks as fit."""
    placement = {}
    for name, count in slots.items():
        if count := min(count, ranks):
            placement[name], ranks = count, ranks - count
    return placement
