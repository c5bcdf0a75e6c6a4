"""kilonet.train, in this process as in a notebook, and in scripts."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kilonet
from kilonet.config.documents import parse_document
from kilonet.config.sources import split_override
from kilonet.models.handed import HandedObjects
from tests.support import own_code
from tests.support.commands import HANG_S, assert_same_run, launcher, records, refusal, success

KEYS = {"image_size": 12, "epochs": 2, "batch": 12, "micro_batch": 3, "log_every": 1}


@pytest.fixture
def fit(recipe, data, run):
    return partial(kilonet.train, recipe, data=data, out=run, device="cpu")


def test_a_run_is_the_commands_and_has_its_metrics_and_model(fit, finished_run, data, capsys):
    stopped = fit(stop_after=5)
    assert (stopped.state, stopped.step, stopped.model.step) == ("stopped", 5, 5)
    assert "stopped after step 5" in capsys.readouterr().out
    run = kilonet.train(None, out=stopped, device="cpu", verbose=False)
    assert capsys.readouterr() == ("", "")
    assert_same_run(run.path, finished_run)
    assert run.metrics == records(finished_run, "val")[-1] and run.history() == records(finished_run, "val")
    assert len(run.history("train")) == run.step == stopped.model.step == 12
    assert run.model.predict(data / "val/red/00.JPEG").argmax() == 2


def test_objects_give_the_run_that_their_file_gives(data, run, tmp_path):
    file, words = own_code.__file__, [f"{key}={value}" for key, value in KEYS.items()]
    named = f"loss={file}:focal", f"augment.custom={file}:blur", "optimizer.lr=0.00001"
    success("train", file, "--data", data, "--out", tmp_path / "named", "--device", "cpu", *words, *named)
    keys = KEYS | {"loss": own_code.focal, "augment": {"custom": own_code.blur}, "optimizer.lr": np.float64(1e-5)}
    kilonet.train(own_code.Net(3, 8), data, run, keys, device="cpu", stop_after=3, workers=1)
    assert "call that again with the same function" in refusal("resume", run)
    kilonet.train(own_code.model, data, run, keys, device="cpu")
    assert_same_run(run, tmp_path / "named")


def test_the_command_resumes_a_run_of_a_module_and_a_loss(data, run, tmp_path):
    def fit(out, gamma, **options):
        keys = KEYS | {"model": own_code.Net(3, 8), "loss": lambda x, t: ((x - t) ** gamma).sum()}
        return kilonet.train("demo", data, out, keys, device="cpu", **options)

    fit(run, 2, stop_after=3)
    with pytest.raises(kilonet.InputError, match="the loss, <loss>, was one formula and is now another"):
        fit(run, 4)
    success("resume", run, "--device", "cpu")
    assert_same_run(run, fit(tmp_path / "whole", 2).path)


def test_a_value_that_an_augmentation_reads_counts_as_its_code(fit):
    def turn(image, rng, degrees):
        return image.rotate(degrees)

    fit(overrides={"augment.custom": partial(turn, degrees=5)}, stop_after=1)
    fit(overrides={"augment.custom": partial(turn, degrees=5)}, stop_after=2)
    with pytest.raises(kilonet.InputError, match="the hash of the code of <partial> was"):
        fit(overrides={"augment.custom": partial(turn, degrees=6)})


@pytest.mark.parametrize("key", ["loss", "augment.custom"])
def test_an_error_in_a_function_names_its_file_and_line(key, fit):
    def broken(first, second, divisor):
        return 1 / divisor

    with pytest.raises(kilonet.InputError, match=f"{__file__}, line {broken.__code__.co_firstlineno + 1}: ZeroDiv"):
        fit(overrides={key: partial(broken, divisor=0)}, workers=1)


def test_ctrl_c_saves_and_gives_the_handlers_back(fit, run, finished_run):
    class Interrupt(kilonet.Callback):
        def on_step_start(self, step):
            if step == 6:
                os.kill(os.getpid(), signal.SIGINT)

    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Interrupt])
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
    assert (kilonet.Run(run).state, kilonet.Run(run).step) == ("interrupted", 6)
    with ThreadPoolExecutor() as thread:
        thread.submit(fit).result()
    assert_same_run(run, finished_run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"epoch": 2}}, "overrides: epoch: unknown key; did you mean 'epochs'"),
        ({"overrides": {"epochs": 2.5}}, "overrides: epochs: "),
        ({"overrides": ["epochs=2"]}, "overrides: should be a dict"),
        ({"overrides": {"callbacks": [kilonet.Callback()]}}, r"pass it in callbacks=\[...\]"),
        ({"overrides": {"model": 3j}}, "should be a name, a path or a module of kilonet.nn, not a complex"),
        ({"overrides": {"model": own_code.Net(5, 8)}}, r"should give logits of shape \(N, 1, 1, 3\)"),
        ({"callbacks": [print]}, "callbacks: 'print' should be a subclass of kilonet.Callback"),
        ({"stop_after": 0}, "stop_after: should be a whole number from 1"),
        ({"init": 3}, "init: should be a path"),
        ({"out": None}, "out: is needed"),
        ({"device": "gpu"}, "gpu"),
    ],
)
def test_bad_arguments_raise_and_write_nothing(arguments, message, fit, run):
    with pytest.raises(kilonet.InputError, match=message):
        fit(**arguments)
    assert not run.exists()


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
    max_leaves=5,
)


@given(plain_values | st.sampled_from(["1e5", "no", "1:30", "0o7", "010", "a: b", "~"]))
def test_an_override_reaches_the_recipe_as_it_was_given(value):
    ((key, text),) = map(split_override, HandedObjects().overrides({"model_args.x": value}))
    assert (key, parse_document(text, "overrides").content) == ("model_args.x", value)


SCRIPT = """
import sys
import kilonet
from tests.support.own_code import Net, focal

RADIUS = 2

def blur(image, rng):
    from PIL import ImageFilter
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, RADIUS)))

data, out = sys.argv[1:]
keys = {KEYS} | dict(loss=focal, augment=dict(custom=blur))
try:
    kilonet.train(Net(3, 8), data, out, keys | dict(batch=600))
except kilonet.InputError:
    pass
kilonet.train(Net(3, 8), data, out, keys, device="cpu", stop_after=3, workers=1)
run = kilonet.train(Net(3, 8), data, out, keys, device="cpu")
if run.rank == 0:
    print("top-1", run.metrics["top1"])
if run.rank == 1:
    raise RuntimeError("after the run")
kilonet.train(Net(3, 8), data, out, keys, device="cpu")
"""


@pytest.mark.slow
def test_a_script_gives_the_same_run_under_mpirun_and_its_error_ends_all_ranks(data, tmp_path, mpi):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(KEYS=KEYS))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    start = partial(subprocess.run, capture_output=True, text=True, timeout=HANG_S, env=env)
    alone = start([sys.executable, script, data, tmp_path / "one"])
    assert alone.returncode == 0, alone.stderr
    ranks = start([launcher(), "-n", "2", sys.executable, script, data, tmp_path / "two"])
    assert ranks.returncode and "RuntimeError: after the run" in ranks.stderr
    assert ranks.stdout.count("finished") == 1 and "ranks   2" in ranks.stdout
    assert_same_run(tmp_path / "two", tmp_path / "one")
    first_job = json.loads((tmp_path / "two/jobs.jsonl").read_text().splitlines()[0])
    assert first_job["command"][1:] == [str(script), str(data), str(tmp_path / "two")]
