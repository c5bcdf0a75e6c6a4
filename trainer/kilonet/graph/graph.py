"""The graph of a network's ops at one input shape, and the means by which a `Function` adds to it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from kilonet.config.section import NonNegative, Section
from kilonet.errors import InputError
from kilonet.graph.initializers import Constant, Fans, Initializer
from kilonet.graph.parameters import Parameter, Role
from kilonet.graph.tensor import DType, HostArray, MemorySpace, Tensor

if TYPE_CHECKING:
    from kilonet.graph.ops.base import Op


class Objective(NamedTuple):
    """The recipe's settings that change how a training graph is traced."""

    label_smoothing: float = 0.0
    mixes: bool = False  # whether it uses mixup or cutmix
    binary: bool = False  # whether binary cross-entropy replaces the model's loss
    threshold: float | None = None  # for the targets of binary cross-entropy
    freezes_statistics: bool = False


class LossInputs(NamedTuple):
    """What a loss that is written as a formula reads. Both are N,1,1,classes and float32."""

    logits: Tensor
    targets: Tensor  # the host makes them


class ParameterSpec(Section):
    """A parameter as a stored graph has it: all but its shape, which the function that uses it works out."""

    name: str
    init: Initializer = Constant()
    weight_decay: bool = False
    lr_scale: NonNegative = 1.0
    requires_grad: bool = True


@dataclass
class Graph:
    """The forward ops and the parameters of a network. Functions append to it, and passes then rewrite its ops."""

    images: Tensor
    classes: int
    training: bool
    objective: Objective = field(default_factory=Objective)
    # What each channel of the images is multiplied by, and what is then added.
    normalization: tuple[tuple[float, ...], tuple[float, ...]] = ((1.0,) * 3, (0.0,) * 3)
    ops: list["Op"] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    trainable: set[str] = field(default_factory=set)  # the parameters that get a gradient
    module: str = ""  # the module being traced
    is_frozen: bool = False  # whether that module is frozen
    module_outputs: dict[str, Tensor] = field(default_factory=dict)
    op_modules: dict["Op", str] = field(default_factory=dict)
    parameter_modules: dict[str, str] = field(default_factory=dict)  # the first module that uses each
    mixup_params: Tensor | None = None
    loss_inputs: LossInputs | None = None  # set once the model has ended; all that follows is float32
    constants: dict[Tensor, HostArray] = field(default_factory=dict)  # inputs that have the same values in every pass

    def __post_init__(self) -> None:
        count = self.images.shape[0]
        self.labels = Tensor("labels", (count,), DType.INDEX, channel_axes=())
        self.keys = Tensor("keys", (count,), DType.KEY, channel_axes=())
        self.scores = Tensor("scores", (count, self.classes), DType.FLOAT, channel_axes=())
        self.losses = Tensor("losses", (count,), DType.FLOAT, channel_axes=())
        self.label_ranks = Tensor("label_ranks", (count,), DType.INDEX, channel_axes=())

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        optional = self.mixup_params, self.loss_inputs and self.loss_inputs.targets
        return self.images, self.labels, self.keys, *filter(None, optional), *self.constants

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.scores, self.losses, self.label_ranks

    def tensor(self, shape: tuple[int, ...], dtype: DType = DType.OPERAND) -> Tensor:
        """A new tensor in the arena, named after the module."""
        return Tensor(self.module, shape, dtype)

    def declare(
        self,
        spec: ParameterSpec,
        shape: tuple[int, ...],
        *,
        file_shape: tuple[int, ...] | None = None,
        fans: Fans | None = None,
        dtype: DType = DType.FLOAT,
        channel_axes: tuple[int, ...] = (-1,),
        is_channels_first: bool = False,
    ) -> Tensor:
        """Returns a parameter's tensor, and registers it at its first use. See `Parameter` for its layouts."""
        tensor = Tensor(spec.name, shape, dtype, MemorySpace.WEIGHTS, channel_axes)
        file_shape = shape if file_shape is None else file_shape
        learns = spec.requires_grad and not self.is_frozen
        if learns and spec.name not in self.parameters:
            self.trainable.add(spec.name)
        role = Role.DECAYED if spec.weight_decay else Role.UNDECAYED
        sample = partial(spec.init.sample, fans or Fans.of(file_shape))
        lr_scale = spec.lr_scale if learns else 0
        return self.register(Parameter(tensor, file_shape, role, sample, lr_scale, None, is_channels_first))

    def register(self, parameter: Parameter) -> Tensor:
        """Adds a parameter or a statistic. If its name is taken, it must be that tensor, which is then shared."""
        new = parameter.tensor
        self.parameter_modules.setdefault(new.name, self.module)
        known = self.parameters.setdefault(new.name, parameter).tensor
        if (known.shape, known.dtype, known.channel_axes) != (new.shape, new.dtype, new.channel_axes):
            raise InputError(f"'{new.name}' is used with the shape {known.shape}, and then with {new.shape}")
        return known

    def module_sizes(self) -> dict[str, int]:
        """The number of parameters of each module, without running statistics and constants."""
        sizes = dict.fromkeys(self.module_outputs, 0)
        for name, parameter in self.parameters.items():
            if parameter.role is not Role.STATISTIC:
                sizes[self.parameter_modules[name]] += math.prod(parameter.file_shape)
        return sizes
