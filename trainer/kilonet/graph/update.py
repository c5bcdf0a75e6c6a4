"""The flat buffers that last, and the two ops that end an update."""

from dataclasses import dataclass, replace

from kilonet.graph.operation import Op
from kilonet.graph.parameters import CHUNK, OVERFLOW, TOTALS, FlatLayout
from kilonet.graph.tensor import Element, Home, Tensor


@dataclass(frozen=True, eq=False)
class SgdUpdate(Op):
    """One update of the flat buffers, in place, as PyTorch's SGD makes it. It leaves the sums at zero.

    `settings` holds the learning rate and 1 / the number of micro-batches. Running statistics move toward their mean
    over the micro-batches. `operands`, where there are any, get the new weights in the operands' number format.
    `counts` is RecordTotals's. From the update that diverged on, nothing changes but the sums. `rates`, like `roles`,
    has a value for each chunk; without it all are 1.
    """

    writes = ("weights", "operands", "velocity", "sums")
    weights: Tensor
    operands: Tensor | None
    velocity: Tensor
    sums: Tensor
    roles: Tensor
    settings: Tensor
    counts: Tensor
    momentum: float
    nesterov: bool
    weight_decay: float
    statistics_momentum: float
    rates: Tensor | None = None


@dataclass(frozen=True, eq=False)
class RecordTotals(Op):
    """Moves an update's totals to `latest`, with NaN for the loss if `overflow` was raised, and clears both.

    `counts` is (updates, updates before the first such loss or any other that was not finite). The device keeps count
    so that the host can name that update without waiting for every one.
    """

    writes = ("totals", "overflow", "latest", "counts")
    totals: Tensor
    overflow: Tensor | None
    latest: Tensor
    counts: Tensor


def flat_buffer(name: str, size: int, element: Element = Element.REAL, home: Home = Home.WEIGHTS) -> Tensor:
    return Tensor(name, (size,), element, home, channel_axes=())


def update_ops(
    layout: FlatLayout, *, exact: bool, momentum: float, nesterov: bool, weight_decay: float, statistics_momentum: float
) -> tuple[RecordTotals, SgdUpdate]:
    size, storage, sum_element = layout.size, layout.storage, Element.FIXED if exact else Element.REAL
    has_rates = any(parameter.rate != 1 for parameter in layout.parameters.values())
    record = RecordTotals(
        totals=replace(TOTALS, element=sum_element),
        overflow=OVERFLOW if exact else None,
        latest=flat_buffer("latest", 3),
        counts=flat_buffer("counts", 2, Element.INDEX),
    )
    return record, SgdUpdate(
        weights=flat_buffer("weights", size),
        operands=None if storage.operand == storage.real else flat_buffer("operands", size, Element.OPERAND),
        velocity=flat_buffer("velocity", size),
        sums=flat_buffer("sums", layout.sums_size, sum_element, Home.SUMS),
        roles=flat_buffer("roles", size // CHUNK, Element.BYTE),
        settings=flat_buffer("settings", 2),
        counts=record.counts,
        momentum=momentum,
        nesterov=nesterov,
        weight_decay=weight_decay,
        statistics_momentum=statistics_momentum,
        rates=flat_buffer("rates", size // CHUNK) if has_rates else None,
    )
