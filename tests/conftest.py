import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import kilonet  # noqa: E402
from tests.support.datasets import TINY_RECIPE, write_folders  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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
