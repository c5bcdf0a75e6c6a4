"""The base class of modules."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from numpy.typing import ArrayLike

from kilonet.errors import InputError
from kilonet.nn.parameter import Buffer, Parameter
from kilonet.nn.recorder import Recorder, Scope
from kilonet.nn.value import Value
from kilonet.user_code.mistakes import Line, calling_line, explained


class Module:
    """As PyTorch's: make modules and parameters attributes in `__init__`, and use them in `forward`.

    A tensor's name is its attribute path. A module holds no weights, and `forward` runs only to trace the model.
    """

    _made_at: Line | None

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        module = super().__new__(cls)
        module._made_at = calling_line()
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        raise InputError("has no forward()")

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        recorder = Recorder.current()
        # Formulas become nodes as they cross a module's boundary, so that each belongs to the module that wrote it.
        _make_nodes([*inputs, *keywords.values()])
        if (name := recorder.names.get(id(self))) is None:  # made inside forward, as in nn.ReLU()(x)
            return self.forward(*inputs, **keywords)
        with recorder.inside(Scope(name, type(self).__name__, self._made_at)), explained(recorder.locate):
            outputs = self.forward(*inputs, **keywords)
            _make_nodes([outputs])
        return outputs

    @property
    def training(self) -> NoReturn:
        raise InputError(
            "has no `training`, as one graph serves training and evaluation. Dropout, DropPath and BatchNorm2d "
            "tell the two apart themselves"
        )

    def register_buffer(self, name: str, data: ArrayLike) -> None:
        setattr(self, name, Buffer(data))

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        setattr(self, name, parameter)

    def add_module(self, name: str, module: object) -> None:
        if not name or "." in name or name == "_made_at" or hasattr(type(self), name):
            raise InputError(f"'{name}' cannot name a module, as it is empty, has a dot or is taken")
        setattr(self, name, module)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return ((name, child) for name, child in vars(self).items() if isinstance(child, Module))

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        """This module and all within it, each before its children. A shared one comes once, or under every name."""
        seen, pending = set(), [(prefix, self, frozenset[int]())]
        while pending:
            name, module, ancestors = pending.pop()
            if id(module) in ancestors:
                raise InputError(f"{name} is a module that holds itself")
            if id(module) not in seen or not remove_duplicate:
                seen.add(id(module))
                yield name, module
                children = [
                    (_joined(name, own), child, ancestors | {id(module)}) for own, child in module.named_children()
                ]
                pending += reversed(children)

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_tensors(self) -> Iterator[tuple[str, Parameter]]:
        """Every parameter and buffer, under each of its names."""
        for prefix, module in self.named_modules(remove_duplicate=False):
            yield from (
                (_joined(prefix, name), own) for name, own in vars(module).items() if isinstance(own, Parameter)
            )

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        first_names: dict[int, tuple[str, Parameter]] = {}
        for name, tensor in self.named_tensors():
            if not isinstance(tensor, Buffer):
                first_names.setdefault(id(tensor), (name, tensor))
        return iter(first_names.values())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Calls the function on every module, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _make_nodes(values: list[object] | tuple[object, ...]) -> None:
    for value in values:
        if isinstance(value, Value):
            value.as_value().node()
        elif isinstance(value, list | tuple):
            _make_nodes(value)
