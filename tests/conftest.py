import gc
import os
import shutil
import signal
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from kilonet.host.cache import cache_folder
from tests.simulated_gpu import cubins
from tests.simulated_gpu.machine import VARIABLE, Machine

# Jobs would inherit nohup's choice, and some tests hang up on them.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import OPEN_MPI, kilonet, need  # noqa: E402
from tests.support.datasets import TINY_RECIPE, write_folders  # noqa: E402
from tests.support.devices import can_simulate, has_real_gpu  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Tests run more ranks than there are cores, so a rank that waits must not spin.
os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"

# Tracing and compiling make many objects that last, which the collector would go through again and again.
gc.set_threshold(20_000)

USERS_CACHE = cache_folder()


def pytest_addoption(parser):
    parser.addoption("--no-simulated-gpu", action="store_true", help="the gpu tests take what CuPy finds, or skip")
    parser.addoption("--few-examples", action="store_true", help="three for each property, as under a sanitizer")


def pytest_configure(config):
    """Before any test imports CuPy. The simulator shows no GPU until a test asks for one."""
    config.simulated_runtime = None
    if not config.getoption("--no-simulated-gpu") and not has_real_gpu() and can_simulate():
        from tests.simulated_gpu.installation import install

        config.simulated_runtime = install()


def pytest_collection_modifyitems(config, items):
    for function in {item.function for item in items if config.getoption("--few-examples")}:
        if own := getattr(function, "_hypothesis_internal_use_settings", None):
            function._hypothesis_internal_use_settings = settings(own, max_examples=3)


def pytest_collection_finish():
    """Spares the collector the imported libraries and the collected tests, which all last to the end."""
    gc.freeze()


def cache_with_builds_in(builds, tmp_path_factory):
    """Keeps the tests' indexes out of the user's cache, but shares its slow builds of the kernels."""
    folder = tmp_path_factory.mktemp("cache")
    builds.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(builds)
    return folder


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = cache_with_builds_in(USERS_CACHE / "kernels", tmp_path_factory)
    os.environ["KILONET_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def simulators_cache(tmp_path_factory):
    return cache_with_builds_in(cubins.CACHE / "kernels", tmp_path_factory)


def put_on_machine(request, monkeypatch, **keys):
    need(can_simulate(), "CuPy 14.3 and g++ for the simulated GPU")
    machine = Machine(**keys)
    for name, value in machine.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KILONET_CACHE", str(request.getfixturevalue("simulators_cache")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if request.config.simulated_runtime:
        request.config.simulated_runtime.device = 0  # an earlier test may have left another current
    return machine


@pytest.fixture
def simulate(request, monkeypatch, tmp_path):
    """Takes a Machine's fields, and puts the commands that the test then runs on that machine."""
    return partial(put_on_machine, request, monkeypatch, journal=str(tmp_path / "journal.jsonl"))


@pytest.fixture
def simulated_runtime(request):
    """For a test whose own process uses the simulated GPU, beside `simulate`."""
    need(can_simulate(), "CuPy 14.3 and g++ for the simulated GPU")
    return request.config.simulated_runtime or pytest.skip("this process has a real GPU, or may not simulate one")


@pytest.fixture(autouse=True)
def gpu_for_marked_tests(request, monkeypatch):
    may_simulate = not request.config.getoption("--no-simulated-gpu") and VARIABLE not in os.environ
    if request.node.get_closest_marker("gpu") and may_simulate and not has_real_gpu():
        put_on_machine(request, monkeypatch)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """48 training and 7 validation JPEGs in three class folders."""
    return write_folders(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, recipe, data):
    """Twelve updates in one process. Tests must not change it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    kilonet("train", recipe, "--data", data, "--out", run, "--device", "cpu")
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(recipe, data, run):
    """The command that made `finished_run`, for another folder."""
    return "train", recipe, "--data", data, "--out", run, "--device", "cpu"


@pytest.fixture(params=["mpich", pytest.param("openmpi", marks=pytest.mark.slow)])
def mpi(request, monkeypatch):
    """Runs a test under each MPI."""
    if request.param == "openmpi":
        need(shutil.which("mpirun.openmpi"), "Open MPI")
        for name, value in OPEN_MPI.items():
            monkeypatch.setenv(name, value)
    return request.param
