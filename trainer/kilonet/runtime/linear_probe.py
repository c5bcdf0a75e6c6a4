"""Fits a network's classifier to its frozen features, by logistic regression.

Fine-tuning then starts from a good classifier, whose gradients do not wreck the features (Kumar et al. 2022).
"""

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.ops.convolution import ConvFunction, LinearFunction
from kilonet.graph.ops.layout import FlattenFunction
from kilonet.graph.ops.loss import BinaryCrossEntropyFunction, CrossEntropyFunction
from kilonet.graph.ops.parameter import IdentityFunction
from kilonet.graph.ops.pooling import AdaptiveAvgPoolFunction
from kilonet.graph.tensor import HostArray
from kilonet.network.network import Network

# The L2 penalty added to the summed loss, relative to the features' variance, so that their scale does not matter.
PENALTY = 1.0
_MAX_ITERATIONS = 200


def feature_network(network: Network) -> Network:
    """Returns the network up to its classifier, whose scores are then the features.

    Raises InputError if the logits are not a linear function of those.
    """
    definition = network.definition
    index = definition.classifier or 0
    classifier, after = definition.nodes[index].function, list(enumerate(definition.nodes))[index + 1 :]
    is_linear = isinstance(classifier, LinearFunction) or (
        isinstance(classifier, ConvFunction)
        and (classifier.kernel, classifier.stride, classifier.padding, classifier.groups) == ((1, 1), (1, 1), (0, 0), 1)
    )
    is_chain = all(node.inputs == (position - 1,) for position, node in after)
    match [node.function for _, node in after if not isinstance(node.function, IdentityFunction | FlattenFunction)]:
        case [*pooling, CrossEntropyFunction(groups=1) | BinaryCrossEntropyFunction()]:
            if (
                is_linear
                and is_chain
                and network.has_row_for_each_class
                and pooling in ([], [AdaptiveAvgPoolFunction()])
            ):
                return network.giving_features
    problem = f"{network.source} does not end in one linear layer and a softmax"
    raise InputError(f"fit_classifier: {problem}; give fit_classifier=false")


def fitted_classifier(network: Network, features: HostArray, labels: HostArray) -> dict[str, HostArray]:
    """Fits the classifier to (N, width) features and returns its tensors.

    `labels` are class indices, whose classes are then weighted equally, or a row of 0 and 1 for each image.
    """
    weight_name, *bias_name = network.head
    centre = features.mean(axis=0) if bias_name else np.zeros(features.shape[1], np.float32)
    deviation = float(np.sqrt(features.var(axis=0, dtype=np.float64).sum())) or 1.0
    weight, bias = _logistic_regression((features - centre) / deviation, labels, network.classes, bool(bias_name))
    temperature = next((loss.temperature for _, loss in network.definition.indexed(CrossEntropyFunction)), 1)
    weight = weight * temperature / deviation
    tensors = dict(zip(network.head, (weight, bias * temperature - weight @ centre), strict=False))
    tensors[weight_name] = weight.reshape(network.parameters[weight_name].file_shape)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def _logistic_regression(x: HostArray, labels: HostArray, classes: int, has_bias: bool) -> tuple[HostArray, HostArray]:
    from scipy.optimize import minimize  # half a second, which most runs need not spend

    loss_of = _softmax_loss if labels.ndim == 1 else _sigmoid_loss
    x = np.column_stack([x, np.full(len(x), has_bias, np.float32)])

    def loss_and_gradient(flat: HostArray) -> tuple[float, HostArray]:
        # The bias is penalised too, which keeps it finite for a class without images.
        loss, errors = loss_of(x @ flat.reshape(classes, -1).T.astype(np.float32), labels)
        return float(loss + PENALTY / 2 * flat @ flat), (errors.T @ x).ravel() + PENALTY * flat

    options = {"maxiter": _MAX_ITERATIONS, "maxcor": 5}
    found = minimize(loss_and_gradient, np.zeros(classes * x.shape[1]), jac=True, method="L-BFGS-B", options=options)
    matrix = found.x.reshape(classes, -1)
    return matrix[:, :-1], matrix[:, -1]


def _softmax_loss(logits: HostArray, labels: HostArray) -> tuple[np.float64, HostArray]:
    """The summed loss, and its gradient in the logits."""
    counts, rows = np.bincount(labels), np.arange(len(labels))
    sample_weights = (len(labels) / np.count_nonzero(counts) / counts[labels]).astype(np.float32)
    logits -= logits.max(axis=1, keepdims=True)
    errors = np.exp(logits)
    totals = errors.sum(axis=1)
    loss = np.sum(sample_weights * (np.log(totals) - logits[rows, labels]), dtype=np.float64)
    errors *= (sample_weights / totals)[:, None]
    errors[rows, labels] -= sample_weights
    return loss, errors


def _sigmoid_loss(logits: HostArray, targets: HostArray) -> tuple[np.float64, HostArray]:
    softplus = np.logaddexp(0, logits)
    return np.sum(softplus - targets * logits, dtype=np.float64), np.exp(logits - softplus) - targets
