"""Fusion passes, which save memory traffic. Each has the name by which a recipe's `fusion` section switches it."""

from collections.abc import Callable

from kilonet.graph.passes.fusion import backward, forward, stem
from kilonet.graph.passes.fusion.sequence import OpSequence

# This one runs before the backward ops are derived, and the others after.
ACTIVATIONS = "activations"

# In order. A batch norm can become a prologue only once no mask is read from its output.
LATE_PASSES: dict[str, Callable[[OpSequence], None]] = {
    "masks": backward.shrink_activation_masks,
    "backward_sums": backward.fuse_into_input_gradients,
    "pooling": backward.unpool_in_batch_norm,
    "shortcuts": backward.optimize_projection_shortcuts,
    "prologues": forward.fuse_norm_prologues,
    "statistics": forward.fuse_statistics,
    "stem": stem.space_to_depth,
}

ALL_FUSIONS = frozenset({ACTIVATIONS, *LATE_PASSES})
