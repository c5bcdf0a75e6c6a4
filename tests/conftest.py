import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from kilonet.cache import cache_folder

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import OPEN_MPI, kilonet, need  # noqa: E402
from tests.support.datasets import TINY_RECIPE, write_folders  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Tests run more ranks than there are cores, so a rank that waits must not spin.
os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps the tests' indexes out of the user's cache, but shares its slow builds of the kernels."""
    folder, builds = tmp_path_factory.mktemp("cache"), cache_folder() / "kernels"
    builds.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(builds)
    os.environ["KILONET_CACHE"] = str(folder)
    return folder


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


@pytest.fixture(params=["mpich", pytest.param("openmpi", marks=pytest.mark.thorough)])
def mpi(request, monkeypatch):
    """Runs a test under each MPI."""
    if request.param == "openmpi":
        need(shutil.which("mpirun.openmpi"), "Open MPI")
        for name, value in OPEN_MPI.items():
            monkeypatch.setenv(name, value)
    return request.param
