"""The ops of the graph, one file for each family: its ops, the functions that emit them, their backward rules and their
ONNX nodes. A backend implements all but the fields of fusions that it lacks.

An op overwrites its outputs in the arena and adds to those in the gradient buffer. No output shares memory with an
input. `x`, `y` are an op's input and output going forward, and `dx`, `dy` the loss's gradients with respect to them.

The ops that the passes and the runtime name are listed here. A new family need not be.
"""

from kilonet.graph.ops.attention import Attention, AttentionBackward
from kilonet.graph.ops.base import GRADIENT_SCALE, STATISTIC_SCALE, AccumulatingOp, Op, accumulator_unit
from kilonet.graph.ops.batch_norm import (
    BatchMoments,
    BatchNorm,
    BatchNormBackwardInput,
    BatchNormBackwardSums,
    NormBackward,
    RunningMoments,
)
from kilonet.graph.ops.convolution import Conv, ConvBackwardInput, ConvBackwardWeights, ConvShape
from kilonet.graph.ops.input import FoldWeights, Mixup, MixupParams, NormalizeImages, apply_mixup
from kilonet.graph.ops.layer_norm import LayerNorm, LayerNormBackward
from kilonet.graph.ops.layout import CopySlice, Crop, Flatten, Region, Span
from kilonet.graph.ops.local_response import LocalResponse, LocalResponseBackward, ResponseNorm
from kilonet.graph.ops.loss import (
    TOP_K,
    AccumulateMetrics,
    BinaryCrossEntropy,
    FormulaLoss,
    LabelRank,
    Loss,
    SoftmaxCrossEntropy,
    SquaredError,
    rank_labels,
)
from kilonet.graph.ops.parts import NO_ACTIVATION, ActivationGradient, Epilogue, Normalization
from kilonet.graph.ops.pointwise import Pointwise, PointwiseSum
from kilonet.graph.ops.pooling import (
    AvgPool,
    AvgPoolBackward,
    Blur,
    MaxPool,
    MaxPoolBackward,
    Unpooling,
    Window,
    blur_weights,
)
from kilonet.graph.ops.update import (
    AdamDirection,
    ChunkSquares,
    ClipFactor,
    Convert,
    RecordTotals,
    RmsPropMomentum,
    StepSettings,
    SwapEma,
    TensorSquares,
    TrustRatio,
    Update,
    UpdateEma,
    flat_buffer,
)
from kilonet.host.modules import import_submodules

__all__ = [
    "GRADIENT_SCALE",
    "NO_ACTIVATION",
    "STATISTIC_SCALE",
    "TOP_K",
    "AccumulateMetrics",
    "AccumulatingOp",
    "ActivationGradient",
    "AdamDirection",
    "Attention",
    "AttentionBackward",
    "AvgPool",
    "AvgPoolBackward",
    "BatchMoments",
    "BatchNorm",
    "BatchNormBackwardInput",
    "BatchNormBackwardSums",
    "BinaryCrossEntropy",
    "Blur",
    "ChunkSquares",
    "ClipFactor",
    "Conv",
    "ConvBackwardInput",
    "ConvBackwardWeights",
    "ConvShape",
    "Convert",
    "CopySlice",
    "Crop",
    "Epilogue",
    "Flatten",
    "FoldWeights",
    "FormulaLoss",
    "LabelRank",
    "LayerNorm",
    "LayerNormBackward",
    "LocalResponse",
    "LocalResponseBackward",
    "Loss",
    "MaxPool",
    "MaxPoolBackward",
    "Mixup",
    "MixupParams",
    "NormBackward",
    "Normalization",
    "NormalizeImages",
    "Op",
    "Pointwise",
    "PointwiseSum",
    "RecordTotals",
    "Region",
    "ResponseNorm",
    "RmsPropMomentum",
    "RunningMoments",
    "SoftmaxCrossEntropy",
    "Span",
    "SquaredError",
    "StepSettings",
    "SwapEma",
    "TensorSquares",
    "TrustRatio",
    "Unpooling",
    "Update",
    "UpdateEma",
    "Window",
    "accumulator_unit",
    "apply_mixup",
    "blur_weights",
    "flat_buffer",
    "rank_labels",
]

import_submodules(__name__)
