"""Records in jobs.jsonl how each job was started: its command line, kilonet's version and the user's commit."""

import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import kilonet_workers
from kilonet.formats.migrations import VERSION_KEY, NewerFormatError, known_version
from kilonet.host.release import release
from kilonet_workers.distributed.launch import is_repeated_command, submission
from kilonet_workers.run.claim import ClaimedRun
from kilonet_workers.run.directory import RunDirectory

_FILE_NAME = "jobs.jsonl"
_VERSION = 1
_GIT_TIMEOUT_S = 10.0
# Such an option belongs to a script that calls `kilonet.train`.
_SECRET_OPTION = re.compile(r"--?[\w-]*(token|secret|password|key)", re.IGNORECASE)


class Checkout(NamedTuple):
    """The state of a git repository that holds some of the user's files."""

    folder: str
    commit: str
    dirty: bool  # a tracked file has changed, or one of the user's files is not tracked

    def __str__(self) -> str:
        return f"commit {self.commit[:12]} of {self.folder}" + " with uncommitted changes" * self.dirty


class JobRecord(NamedTuple):
    """A line of jobs.jsonl. The fields are its keys."""

    time: str
    step: int  # the number of updates that the run had made when the job started
    command: list[str]
    folder: str  # the working directory
    kilonet: str
    git: list[Checkout]
    submission: str | None = None  # shared with the job's requeues and restarts

    @property
    def command_line(self) -> str:
        return shlex.join(self.command)

    @property
    def code(self) -> str:
        """The versions of kilonet and of the user's files, in words."""
        return "; ".join([f"kilonet {self.kilonet}", *map(str, self.git)])

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"git": [checkout._asdict() for checkout in self.git]}


def record_job(run: ClaimedRun, command: Sequence[str], files: Sequence[Path], step: int) -> str:
    """Appends this job to jobs.jsonl, and returns a line for the log.

    `files` are the user's recipe, model and Python files. Without any, the working directory's commit is recorded.
    """
    job = JobRecord(
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        step=step,
        command=_without_secrets(command),
        folder=str(Path().resolve()),
        kilonet=release(kilonet_workers),
        git=_checkouts(files),
        submission=submission(),
    )
    stored = {VERSION_KEY: _VERSION} | job.as_json()
    path = run.path / _FILE_NAME
    is_cut_short = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    run.append(path, "\n" * is_cut_short + json.dumps(stored))
    return f"code    {job.code}"


def read_jobs(run: RunDirectory) -> list[JobRecord]:
    """The run's jobs, oldest first. Runs of earlier releases have none."""
    path, jobs = run.path / _FILE_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            stored = json.loads(line)
            known_version(stored.pop(VERSION_KEY), _VERSION, str(path))
            jobs.append(JobRecord(**stored | {"git": [Checkout(**checkout) for checkout in stored["git"]]}))
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # a full disk may have cut the line short
    return jobs


def continues_own_checkpoint(run: RunDirectory, command: Sequence[str]) -> bool:
    """Whether this job is a requeue or a restart, and an earlier attempt at its command saved the newest checkpoint."""
    if not (is_repeated_command() and (saved := run.checkpoints())):
        return False
    own = submission(), _without_secrets(command)
    attempts = takewhile(lambda job: (job.submission, job.command) == own, reversed(read_jobs(run)))
    return any(job.step < max(saved) for job in attempts)


def without_credentials(text: str) -> str:
    """The text with the user, password and query of each URL in it left out, as any of them may be a token."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def _without_secrets(command: Sequence[str]) -> list[str]:
    words = []
    for previous, word in pairwise(["", *command]):
        option, equals, _ = word.partition("=")
        if _SECRET_OPTION.fullmatch(previous) and not word.startswith("--"):
            words.append("...")
        else:
            words.append(f"{option}=..." if equals and _SECRET_OPTION.fullmatch(option) else without_credentials(word))
    return words


def _checkouts(files: Sequence[Path]) -> list[Checkout]:
    found: dict[str, Checkout] = {}
    resolved = [file.resolve() for file in files]
    for folder in dict.fromkeys(file.parent for file in resolved) or [Path()]:
        # There may be no git, no repository or no commit yet.
        with suppress(OSError, subprocess.SubprocessError):
            root, commit = _git(folder, "rev-parse", "--show-toplevel", "HEAD").rstrip("\n").rsplit("\n", 1)
            if root not in found:
                has_changes = bool(_git(folder, "status", "--porcelain", "--untracked-files=no"))
                found[root] = Checkout(root, commit, has_changes)
            if not all(_git(folder, "ls-files", "--", file.name) for file in resolved if file.parent == folder):
                found[root] = found[root]._replace(dirty=True)
    return list(found.values())


def _git(folder: Path, *arguments: str) -> str:
    # With its optional lock, `status` could make the user's own `git commit` fail.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S, check=True)
    return done.stdout.decode(errors="replace")
