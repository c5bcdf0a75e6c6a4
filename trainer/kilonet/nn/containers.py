"""Modules that only hold others."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from kilonet.errors import InputError
from kilonet.nn.module import Module

# A container takes a plain function too, such as an activation from the model's own file.
Member = Callable[..., Any]


class _Container(Module):
    """Holds members in order, each as an attribute with its name."""

    def __init__(self, members: Iterable[tuple[str, Member]]) -> None:
        self._names: list[str] = []
        for name, member in members:
            self.add_module(name, member)

    def add_module(self, name: str, module: object) -> None:
        if isinstance(module, type):
            raise InputError(f"gets the class {module.__name__}, where it needs a module; write {module.__name__}()")
        if not callable(module):
            hint = "; unpack it with *" if isinstance(module, list | tuple) else ""
            raise InputError(f"needs modules, but gets a {type(module).__name__}{hint}")
        super().add_module(name, module)
        self._keep(name)

    def __setattr__(self, name: str, value: object) -> None:
        """As in PyTorch, a module that is assigned to a new attribute becomes the last member."""
        super().__setattr__(name, value)
        if isinstance(value, Module):
            self._keep(name)

    def _keep(self, name: str) -> None:
        if name not in self._names:
            self._names.append(name)

    def __len__(self) -> int:
        return len(self._names)


class ModuleList(_Container):
    def __init__(self, modules: Iterable[Member] | None = None) -> None:
        super().__init__((str(index), module) for index, module in enumerate(modules or ()))

    def append(self, module: Member) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Member]) -> Self:
        for module in modules:
            self.append(module)
        return self

    __iadd__ = extend

    def __iter__(self) -> Iterator[Member]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(self._names[index])
        return getattr(self, self._names[index])

    def __setitem__(self, index: int, module: Member) -> None:
        self.add_module(self._names[index], module)

    def _part(self, names: list[str]) -> "ModuleList":
        return ModuleList(getattr(self, name) for name in names)


class Sequential(ModuleList):
    """Calls its members in order. They are named 0, 1, ..., or by the keys of one dict."""

    def __init__(self, *modules: Member | Mapping[str, Member]) -> None:
        super().__init__()
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        for name, module in named.items():
            self.add_module(str(name), module)

    def forward(self, x: Any) -> Any:
        for member in self:
            x = member(x)
        return x

    def _part(self, names: list[str]) -> "Sequential":
        return Sequential({name: getattr(self, name) for name in names})


class ModuleDict(_Container):
    def __init__(self, modules: Mapping[str, Member] | Iterable[tuple[str, Member]] | None = None) -> None:
        super().__init__(dict(modules or {}).items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> Member:
        return dict(self.items())[name]

    def __setitem__(self, name: str, module: Member) -> None:
        self.add_module(name, module)

    def items(self) -> list[tuple[str, Member]]:
        return [(name, getattr(self, name)) for name in self._names]

    def values(self) -> list[Member]:
        return [module for _, module in self.items()]


class Identity(Module):
    def __init__(self, *unused: object, **also_unused: object) -> None:
        """Takes any arguments, as PyTorch's does, so that it can stand in for another module."""

    def forward(self, x: Any) -> Any:
        return x
