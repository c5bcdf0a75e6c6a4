"""The direction of imports inside the trainer, where import-linter cannot check it alone."""

import subprocess
import sys
import tomllib

from tests.support.commands import REPOSITORY


def test_every_module_is_in_a_layer():
    """import-linter's own `exhaustive` option cannot check a package that spans several layers."""
    contracts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (contract,) = (contract for contract in contracts if contract.get("containers") == ["kilonet"])
    prefixes = tuple(f"{name.strip()}." for layer in contract["layers"] for name in layer.split("|"))
    package = REPOSITORY / "trainer/kilonet"
    files = [".".join(path.relative_to(package).parts) for path in package.rglob("*.py") if path.stem != "__init__"]
    assert files
    assert [file for file in files if not file.startswith(prefixes)] == []


def test_the_crops_that_loader_processes_import_need_neither_pydantic_nor_numba():
    program = """
import sys
import kilonet.darknet.recipe.crops, kilonet.images.transforms
print(sorted({"pydantic", "numba", "rich", "yaml"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
