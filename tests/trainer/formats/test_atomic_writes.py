"""kilonet's own files are whole or absent, however their writers overlap."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilonet.formats.files import open_atomically, remove_unfinished, write_atomically
from tests.support.writers import suspended_writers


@given(st.permutations([0, 1, 2] * 3))
def test_of_overlapping_writers_all_succeed_and_the_last_to_finish_wins(tmp_path_factory, turns):
    path, published = tmp_path_factory.mktemp("overlap") / "file", None

    def writer(content):
        with open_atomically(path) as file:
            for _ in range(2):
                file.write(content)
                file.flush()
                yield None
        yield content * 2

    writers = [writer(content) for content in (b"a", b"bb", b"ccc")]
    for turn in turns:
        published = next(writers[turn]) or published
        assert (path.read_bytes() if path.exists() else None) == published
    assert list(path.parent.iterdir()) == [path]


def test_a_writer_that_begins_just_before_anothers_rename_is_not_published_half_written(tmp_path, monkeypatch):
    path, replace = tmp_path / "file", os.replace
    with ExitStack() as second:

        def replace_once_the_second_has_begun(*arguments):
            monkeypatch.setattr(os, "replace", replace)
            second.enter_context(open_atomically(path)).write(b"second")
            replace(*arguments)

        monkeypatch.setattr(os, "replace", replace_once_the_second_has_begun)
        write_atomically(path, b"first")
        assert path.read_bytes() == b"first"
    assert path.read_bytes() == b"second"


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    write_atomically(path := tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_taking_files_over_shuts_out_their_writers_and_no_others(tmp_path):
    with open_atomically(tmp_path / "a") as other, suspended_writers(taken := tmp_path / "[ab]-1"):
        remove_unfinished(tmp_path, "[ab]")
        write_atomically(taken, b"the new owner's")
        other.write(b"kept")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"kept", "[ab]-1": b"the new owner's"}


def test_the_longest_name_can_be_written_and_taken_over(tmp_path):
    with suspended_writers(path := tmp_path / ("n" * 255)):
        remove_unfinished(tmp_path, path.name)
        write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
