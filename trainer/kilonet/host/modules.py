"""Imports a package's modules for what they register."""

import importlib
import pkgutil


def import_submodules(package: str) -> None:
    """So that a new file takes effect without being listed anywhere."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
