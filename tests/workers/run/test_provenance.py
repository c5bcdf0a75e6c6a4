import json
import subprocess

import pytest

from kilonet.errors import InputError
from kilonet.host.release import VERSION
from kilonet_workers.run.claim import claim
from kilonet_workers.run.provenance import read_jobs, record_job


def git(folder, *arguments):
    words = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run([*words, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    (folder / "nets").mkdir(parents=True)
    for name in ("recipe.yaml", "nets/net.py", "notes.txt"):
        (folder / name).write_text("first\n")
    git(folder, "init")
    git(folder, "remote", "add", "origin", "https://me:token@example.org/project")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


@pytest.fixture
def claimed(run):
    with claim(run) as claimed:
        yield claimed


def test_each_job_records_its_command_version_and_commit(claimed, project, run):
    files, commit = [project / "recipe.yaml", project / "nets/net.py"], git(project, "rev-parse", "HEAD")
    (project / "results.csv").write_text("untracked, and not one of the run's files")
    line = record_job(claimed, ["kilonet", "train", "a b", "x=https://me:token@example.org/a?key=token"], files, 0)
    assert VERSION in line and commit[:12] in line and "uncommitted" not in line
    (project / "notes.txt").write_text("second\n")
    assert "with uncommitted changes" in record_job(claimed, ["kilonet", "resume"], files, 8)
    first, second = read_jobs(claimed)
    assert first.command_line == "kilonet train 'a b' x=https://example.org/a"
    assert (first.git, second.git) == ([(str(project), commit, False)], [(str(project), commit, True)])
    assert (first.step, second.step) == (0, 8)
    assert "token" not in (run / "jobs.jsonl").read_text()


def test_a_file_that_git_does_not_track_is_an_uncommitted_change(claimed, project):
    (project / "nets/new.py").touch()
    assert "uncommitted" in record_job(claimed, [], [project / "recipe.yaml", project / "nets/new.py"], 0)


def test_without_files_the_working_directory_counts(claimed, project, monkeypatch):
    monkeypatch.chdir(project / "nets")
    assert git(project, "rev-parse", "HEAD")[:12] in record_job(claimed, [], [], 0)


def test_neither_git_nor_a_repository_nor_a_commit_is_needed(claimed, project, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    record_job(claimed, [], [tmp_path / "recipe.yaml"], 0)
    git(tmp_path, "init")
    record_job(claimed, [], [tmp_path / "recipe.yaml"], 0)
    monkeypatch.setenv("PATH", "")
    record_job(claimed, [], [project / "recipe.yaml"], 0)
    assert [job.git for job in read_jobs(claimed)] == [[], [], []]


def test_a_line_that_was_cut_short_costs_no_other_and_a_newer_format_is_refused(claimed, run):
    (run / "jobs.jsonl").write_text('{"format_version": 1, "ti')
    record_job(claimed, ["kilonet"], [], 3)
    assert [job.step for job in read_jobs(claimed)] == [3]
    (run / "jobs.jsonl").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="needs a newer kilonet"):
        read_jobs(claimed)


def test_a_scripts_secret_options_are_not_recorded(claimed):
    record_job(
        claimed, ["fit.py", "--api-key", "abc", "--HF_TOKEN=abc", "model_args.class_token=true", "--keys", "2"], [], 0
    )
    assert (
        read_jobs(claimed)[0].command_line == "fit.py --api-key ... --HF_TOKEN=... model_args.class_token=true --keys 2"
    )
