"""Fits a network's classifier to its frozen features, by logistic regression.

Fine-tuning then starts from a good classifier, whose gradients do not wreck the features (Kumar et al. 2022).
"""

from dataclasses import replace

import numpy as np

from kilonet.errors import InputError
from kilonet.graph.tensor import HostArray
from kilonet.layers import AvgPool, Connected, Convolution, Cost, Softmax
from kilonet.layers.network import Network, classifier_index

# The L2 penalty added to the summed loss, relative to the features' variance, so that their scale does not matter.
PENALTY = 1.0
_MAX_ITERATIONS = 200


def feature_network(network: Network) -> Network:
    """Returns the network up to its classifier, whose scores are then the features.

    Raises InputError if the logits are not a linear function of those.
    """
    index = classifier_index(network.layers) or 0
    classifier, *after = network.layers[index:]
    is_pointwise = isinstance(classifier, Convolution) and (classifier.size, classifier.stride) == (1, 1)
    if is_pointwise and after and isinstance(after[0], AvgPool) and not (after[0].size or after[0].output_size):
        del after[0]
    is_linear = (
        isinstance(classifier, Connected | Convolution)
        and (classifier.activation, classifier.batch_norm, classifier.input) == ("linear", False, None)
        and (isinstance(classifier, Connected) or (is_pointwise and classifier.groups == 1))
    )
    ends_in_softmax = after and all(isinstance(layer, Softmax | Cost) for layer in after)
    if not (is_linear and ends_in_softmax and isinstance(after[0], Softmax) and after[0].groups == 1):
        problem = f"{network.source} does not end in one linear layer and a softmax"
        raise InputError(f"fit_classifier: {problem}; give fit_classifier=false")
    body = replace(network, layers=(*network.layers[:index], *([AvgPool()] if is_pointwise else [])), locations=())
    return replace(body, classes=network.parameters[network.head[0]].file_shape[1], freeze=None)


def fitted_classifier(network: Network, features: HostArray, labels: HostArray) -> dict[str, HostArray]:
    """Fits the classifier to (N, width) features and returns its tensors. Classes are weighted equally."""
    weight_name, *bias_name = network.head
    centre = features.mean(axis=0) if bias_name else np.zeros(features.shape[1], np.float32)
    deviation = float(np.sqrt(features.var(axis=0, dtype=np.float64).sum())) or 1.0
    weight, bias = _logistic_regression((features - centre) / deviation, labels, network.classes, bool(bias_name))
    temperature = next(layer.temperature for layer in network.layers if isinstance(layer, Softmax))
    weight = weight * temperature / deviation
    tensors = dict(zip(network.head, (weight, bias * temperature - weight @ centre), strict=False))
    tensors[weight_name] = weight.reshape(network.parameters[weight_name].file_shape)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def _logistic_regression(x: HostArray, labels: HostArray, classes: int, has_bias: bool) -> tuple[HostArray, HostArray]:
    from scipy.optimize import minimize  # half a second, which most runs need not spend

    counts, rows = np.bincount(labels), np.arange(len(labels))
    sample_weights = (len(labels) / np.count_nonzero(counts) / counts[labels]).astype(np.float32)
    x = np.column_stack([x, np.full(len(x), has_bias, np.float32)])

    def loss_and_gradient(flat: HostArray) -> tuple[float, HostArray]:
        # The bias is penalised too, which keeps it finite for a class without images.
        logits = x @ flat.reshape(classes, -1).T.astype(np.float32)
        logits -= logits.max(axis=1, keepdims=True)
        errors = np.exp(logits)
        totals = errors.sum(axis=1)
        loss = np.sum(sample_weights * (np.log(totals) - logits[rows, labels]), dtype=np.float64)
        errors *= (sample_weights / totals)[:, None]
        errors[rows, labels] -= sample_weights
        return float(loss + PENALTY / 2 * flat @ flat), (errors.T @ x).ravel() + PENALTY * flat

    options = {"maxiter": _MAX_ITERATIONS, "maxcor": 5}
    found = minimize(loss_and_gradient, np.zeros(classes * x.shape[1]), jac=True, method="L-BFGS-B", options=options)
    matrix = found.x.reshape(classes, -1)
    return matrix[:, :-1], matrix[:, -1]
