"""Dropout and drop path. Their masks depend only on the seed, the image's place in the run and the module's name."""

from numbers import Real

from kilonet.errors import InputError
from kilonet.graph.ops.pointwise import DropoutFunction
from kilonet.nn.arguments import only
from kilonet.nn.module import Module
from kilonet.nn.recorder import Recorder
from kilonet.nn.value import Traced, Value, call


class Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = _probability("p", p)

    def forward(self, x: Traced) -> Value:
        return call(DropoutFunction(probability=self.p, salt=Recorder.current().salt()), x)


class DropPath(Module):
    """Zeroes a residual branch for whole images, as timm's does. `stochastic_depth` sets its probability."""

    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True) -> None:
        only("scale_by_keep", scale_by_keep, True)
        self.drop_prob = _probability("drop_prob", drop_prob)

    def forward(self, x: Traced) -> Value:
        salt = Recorder.current().salt()
        return call(DropoutFunction(probability=self.drop_prob, salt=salt, by_image=True, ends_branch=True), x)


def _probability(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise InputError(f"{name} should be at least 0 and less than 1, not {value!r}")
    return float(value)
