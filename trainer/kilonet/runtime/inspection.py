"""Runs a batch through a network op by op, to find each layer's norms and the first value that is not finite."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kilonet.backends.base import Backend, Images
from kilonet.config.recipe import Fusion, Recipe
from kilonet.graph import ops
from kilonet.graph.ops import Op
from kilonet.graph.parameters import OVERFLOW, Role
from kilonet.graph.tensor import DType, HostArray, Tensor
from kilonet.network.network import Network
from kilonet.runtime.replica import Replica


class Fault(NamedTuple):
    """Where a value was not finite or overflowed: the layer, and which of its results it was."""

    layer: str
    what: str


class LayerNorms(NamedTuple):
    """One layer's L2 norms over the whole batch. A layer without parameters has only `activation`."""

    name: str
    type: str
    activation: float
    gradient: float | None
    weight: float | None
    update: float | None  # None too if no update was made


class Inspection:
    """Collects norms and faults over a batch, on an unfused replica, in which every layer's output is stored."""

    def __init__(self, network: Network, recipe: Recipe, backend: Backend[Any], weights: dict[str, HostArray]) -> None:
        unfused = recipe.model_copy(update={"fusion": Fusion.model_validate(False)})
        self._replica = Replica(network, unfused, backend)
        self._replica.load(weights)
        self._weights = weights
        self._squares: defaultdict[str, float] = defaultdict(float)
        self._faults: dict[int, Fault] = {}  # by the op's index in the pass
        self._gradient_overflowed: set[str] = set()
        self._parameters = _parameters_by_layer(network)

    @property
    def first_fault(self) -> Fault | None:
        return self._faults[min(self._faults)] if self._faults else None

    def follow(self, images: Images, labels: HostArray, keys: HostArray | None, batch: int | None) -> None:
        """Runs one micro-batch: forward and backward as part of `batch` images, or inference if that is None."""
        for plan, index, written in self._replica.run_by_op(images, labels, keys, batch):
            op, layer = plan.ops[index], plan.graph.op_modules[plan.origins[index]]
            for name, output in plan.graph.module_outputs.items():
                if output in written:
                    self._squares[name] += norm_of([written[output]]) ** 2
            what = _describe_output(op, plan.origins[index])
            if not all(_is_finite(tensor, values) for tensor, values in written.items()):
                self._faults.setdefault(index, Fault(layer, what))
            if OVERFLOW in written and written[OVERFLOW].any():
                self._faults.setdefault(index, Fault(layer, f"{what}, beyond the range of fixed-point accumulation"))
                if what == "gradient":
                    self._gradient_overflowed.add(layer)

    def fault_in_update(self, after: Mapping[str, HostArray]) -> Fault | None:
        """The first layer whose weights are not finite `after` the update, if any."""
        for layer, names in self._parameters.items():
            if not all(np.isfinite(after[name]).all() for name in names):
                return Fault(layer, "updated weights")
        return None

    def norms(self, after: Mapping[str, HostArray] | None) -> list[LayerNorms]:
        """Returns each layer's norms. `after` is the weights after the update, if one was made."""
        gradients, before, rows = self._replica.gradients(), self._weights, []
        for name, kind in self._replica.network.modules().items():
            row = LayerNorms(name, kind, math.sqrt(self._squares[name]), None, None, None)
            if keys := self._parameters.get(name):
                gradient = math.nan if name in self._gradient_overflowed else norm_of(gradients[key] for key in keys)
                update = (
                    norm_of(np.subtract(after[key], before[key], dtype=np.float64) for key in keys) if after else None
                )
                row = row._replace(gradient=gradient, weight=norm_of(before[key] for key in keys), update=update)
            rows.append(row)
        return rows


def _parameters_by_layer(network: Network) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, parameter in network.parameters.items():
        if parameter.role is not Role.STATISTIC:
            found[network.module_of(name)].append(name)
    return dict(found)


def _describe_output(op: Op, origin: Op) -> str:
    if isinstance(origin, ops.Loss | ops.FormulaLoss):
        return "loss"
    if isinstance(origin, ops.BatchMoments | ops.RunningMoments):
        return "batch-norm statistics"
    return "output" if op is origin else "gradient"


def _is_finite(tensor: Tensor, values: HostArray) -> bool:
    return tensor.dtype not in (DType.OPERAND, DType.FLOAT) or bool(np.isfinite(values).all())


def norm_of(arrays: Iterable[HostArray]) -> float:
    """The L2 norm of all the arrays together, computed in float64."""
    with np.errstate(all="ignore"):
        return math.sqrt(sum(np.square(values.astype(np.float64)).sum() for values in arrays))
