"""Fusion passes, which save memory traffic. Each has the name by which a recipe's `fusion` section switches it."""

from collections.abc import Callable

from kilonet.graph.passes.fusion import backward, epilogues, forward, stem
from kilonet.graph.passes.fusion.sequence import OpSequence

# These run before the backward ops are derived, and the others after.
TOKENS, ACTIVATIONS = "tokens", "activations"

# In order. A batch norm can become a prologue only once no mask is read from its output.
LATE_PASSES: dict[str, Callable[[OpSequence], None]] = {
    "masks": backward.shrink_activation_masks,
    "backward_sums": backward.fuse_into_input_gradients,
    "pooling": backward.unpool_in_batch_norm,
    "shortcuts": backward.optimize_projection_shortcuts,
    "prologues": forward.fuse_norm_prologues,
    "statistics": forward.fuse_statistics,
    "stem": stem.space_to_depth,
    "residuals": epilogues.fuse_residuals,
    "epilogues": epilogues.fuse_epilogues,
    "biases": epilogues.fuse_bias_gradients,
}

ALL_FUSIONS = frozenset({TOKENS, ACTIVATIONS, *LATE_PASSES})
