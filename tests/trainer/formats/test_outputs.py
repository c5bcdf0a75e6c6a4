"""Writing the files that a user names: atomically, and without replacing what they may want to keep."""

import os
import stat
import threading

import pytest

from kilonet import InputError
from kilonet.formats.outputs import Outputs


def is_earlier(path):
    return path.read_bytes().startswith(b"ours")


def write(path, content=b"ours, new", inputs=(), force=False):
    Outputs(inputs, force=force).write({path: [content]}, is_earlier)


def test_only_an_earlier_output_is_replaced_without_force(tmp_path):
    (path := tmp_path / "out").write_bytes(b"a thesis")
    with pytest.raises(InputError, match=r"out: is there already.*--force"):
        write(path)
    assert path.read_bytes() == b"a thesis"
    write(path, b"ours, first", force=True)
    write(path)
    assert path.read_bytes() == b"ours, new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_kept_under_any_name(tmp_path, link):
    (source := tmp_path / "in").write_bytes(b"ours, read")
    link(source, tmp_path / "other")
    with pytest.raises(InputError, match="is one of the inputs"):
        write(tmp_path / "other", inputs=[source])
    assert source.read_bytes() == b"ours, read"


@pytest.mark.parametrize("name", ["config.yaml", "run.stop", "checkpoints/step-00000099.safetensors"])
def test_a_runs_files_are_kept_even_before_they_exist(tmp_path, name):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(InputError, match="belongs to a run"):
        write(tmp_path / name)
    write(tmp_path / "report.html")


def test_a_link_is_written_through_and_the_mode_is_kept(tmp_path):
    (target := tmp_path / "target").write_bytes(b"ours, old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    write(link)
    assert link.is_symlink() and (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"ours, new", 0o640)


def test_a_pipe_gets_the_content_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"ours, new" and pipe.is_fifo()


def test_a_second_writer_in_the_middle_of_the_first_does_not_mix_with_it(tmp_path):
    def interrupted():
        yield b"ours, " + b"1" * 99_999
        (other := threading.Thread(target=write, args=(tmp_path / "out", b"ours, " + b"2" * 299_999))).start()
        other.join()
        yield b"1"

    Outputs().write({tmp_path / "out": interrupted()}, is_earlier)
    assert (tmp_path / "out").read_bytes() == b"ours, " + b"1" * 100_000


@pytest.mark.parametrize("failing", range(5))
def test_a_set_is_whole_or_untouched_whichever_rename_fails(tmp_path, monkeypatch, failing):
    before = {tmp_path / name: f"ours, old {name}".encode() for name in "abc"}
    for path, content in before.items():
        path.write_bytes(content)
    calls, rename = iter(range(99)), os.rename

    def unreliable(*paths):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")
        rename(*paths)

    files = {tmp_path / "a": [b"ours, new"], tmp_path / "b": [b"ours, new"], tmp_path / "c": None}
    monkeypatch.setattr(os, "rename", unreliable)
    with pytest.raises(InputError, match="No space left"):
        Outputs().write(files, is_earlier)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    Outputs().write(files, is_earlier)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys("ab", b"ours, new")
