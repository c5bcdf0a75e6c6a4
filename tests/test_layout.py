"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import re

import pytest

from tests.support.commands import REPOSITORY

TRAINER, WORKERS = REPOSITORY / "trainer/kilonet", REPOSITORY / "workers/kilonet_workers"
FOR_THE_COMMAND_LINE = re.compile(
    r"print|exit|SystemExit|sys\.(argv|exit|stdout|stderr)|os\.(_exit|exec\w+)|traceback\.print_\w+|typer\..*"
)


def test_only_entry_points_lie_loose():
    assert {path.name for path in TRAINER.glob("*.py")} == {"__init__.py", "model.py", "errors.py"}
    assert {path.name for path in WORKERS.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("package", [TRAINER, WORKERS], ids=lambda path: path.name)
def test_only_the_command_line_exits_prints_or_reads_its_arguments(package):
    found = [
        f"{path.relative_to(package)}:{node.lineno}"
        for path in package.rglob("*.py")
        if not path.is_relative_to(WORKERS / "cli")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Name | ast.Attribute) and FOR_THE_COMMAND_LINE.fullmatch(ast.unparse(node))
    ]
    assert found == []


def test_every_file_that_the_architecture_names_exists():
    page = (REPOSITORY / "docs/architecture.md").read_text("utf-8")
    named = set(re.findall(r"`([\w./]+(?:\.py|\.cu|/))`", page))
    folders = (REPOSITORY / name for name in ("trainer", "workers", "tests", "cfg"))
    paths = [f"{path}/" if path.is_dir() else str(path) for folder in folders for path in (folder, *folder.rglob("*"))]
    assert len(named) > 50
    assert {name for name in named if not any(path.endswith(f"/{name}") for path in paths)} == set()
