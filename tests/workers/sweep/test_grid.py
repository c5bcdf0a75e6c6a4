import json
import os
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kilonet.config.documents import parse_document
from kilonet.errors import InputError
from kilonet_workers.sweep.grid import parse_grid


def test_a_sweep_splits_only_between_values():
    grid = parse_grid(["augment.crop_scale=[0.1,1], [0.3, 1]"])
    assert list(grid.values()) == [("augment.crop_scale=[0.1,1]",), ("augment.crop_scale=[0.3, 1]",)]
    assert list(parse_grid(["model=../../a.yaml,/b.py"])) == ["model=.._.._a.yaml", "model=_b.py"]
    grid = parse_grid([" loss = bce, ~/my code/mine.py:focal,", "distill.teacher=hf:timm/resnet18.a1_in1k"])
    assert list(grid.values()) == [
        (f"loss={loss}", "distill.teacher=hf:timm/resnet18.a1_in1k") for loss in ("bce", "~/my code/mine.py:focal")
    ]


def test_a_folders_name_does_not_depend_on_the_order_of_the_keys_and_is_never_too_long():
    assert set(parse_grid(["seed=1,2", "epochs=3"])) == set(parse_grid(["epochs=3", "seed=2,1"]))
    assert list(parse_grid(["seed=1", "epochs=3"])) == ["epochs=3,seed=1"]
    long = parse_grid([f"model={'é' * 200}/a.py,{'é' * 200}/b.py"])
    assert len(long) == 2 and all(len(os.fsencode(name)) < 256 for name in long)


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["seed=1", "seed=2"], "is given twice"),
        (["epochs=1,2"], "is also set for all runs"),
        (["optimizer.lr=0.1,1e-1"], "0.1 and 1e-1 are the same value"),
        (["model=a/b.py,a_b.py"], "would both write to"),
        (["seed=1,,2"], "should be KEY=VALUE,VALUE"),
        (["seed="], "should be KEY=VALUE,VALUE"),
        (["=1,2"], "should be KEY=VALUE,VALUE"),
        (["mean=[1,2"], "brackets around each list"),
        ([f"{key}=0,1,2,3,4,5" for key in "abcd"], "makes 1,296 runs"),
    ],
)
def test_a_bad_grid_is_refused(sweeps, message):
    with pytest.raises(InputError, match=message):
        parse_grid(sweeps, ["epochs=3"])


values = st.integers(0, 99) | st.text("ab ,:#[]'", min_size=1, max_size=4) | st.lists(st.integers(0, 9), max_size=3)


@given(st.dictionaries(st.sampled_from("xyz"), st.lists(values, min_size=1, max_size=3, unique_by=str), min_size=1))
def test_the_grid_is_the_product_of_the_values_that_were_written(axes):
    try:
        grid = parse_grid([f"{key}={json.dumps(listed)[1:-1]}" for key, listed in axes.items()])
    except InputError as error:
        assume("would both write to" not in str(error))
        raise
    found = [tuple(parse_document(override[2:], "").content for override in point) for point in grid.values()]
    assert found == list(product(*axes.values()))


@given(st.text("a=1.,/[]{}:'\"&*!#- \n\udc80é", max_size=12))
def test_any_text_is_refused_or_gives_folders_right_inside_the_sweeps(text):
    with suppress(InputError):
        assert all("/" not in name and name not in ("", ".", "..") for name in parse_grid([f"k={text}"]))
