"""The recipe's switches for the fusion passes."""

from typing import Any

from pydantic import model_validator

from kilonet.config.section import Section


class Fusion(Section):
    """A switch for each pass of graph/passes/fusion. `fusion: true` or `fusion: false` sets them all."""

    activations: bool = True
    masks: bool = True
    backward_sums: bool = True
    pooling: bool = True
    shortcuts: bool = True
    prologues: bool = True
    statistics: bool = True
    stem: bool = True

    @model_validator(mode="before")
    @classmethod
    def _one_flag_for_all(cls, value: Any) -> Any:
        return dict.fromkeys(cls.model_fields, value) if isinstance(value, bool) else value

    @property
    def enabled(self) -> frozenset[str]:
        return frozenset(name for name, is_on in self if is_on)
