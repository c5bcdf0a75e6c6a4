"""Passes that save trips through memory, by the names that a recipe's `fusion` gives them."""

from collections.abc import Callable

from kilonet.graph.passes.fusion import backward, forward, stem
from kilonet.graph.passes.fusion.sequence import OpSequence

# This one runs before the backward ops are derived, and the others after.
ACTIVATIONS = "activations"

# In order. A batch norm can become a prologue only once no mask is read from its output.
LATE_PASSES: dict[str, Callable[[OpSequence], None]] = {
    "masks": backward.shrink_masks,
    "backward_sums": backward.sum_in_input_gradients,
    "pooling": backward.unpool_in_batch_norm,
    "shortcuts": backward.slim_shortcuts,
    "prologues": forward.normalize_on_reading,
    "statistics": forward.take_moments_in_convolutions,
    "stem": stem.fold_space_into_depth,
}

ALL_FUSIONS = frozenset({ACTIVATIONS, *LATE_PASSES})
