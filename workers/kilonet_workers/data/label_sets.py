"""The labels of a multi-label split: a row of class indices for each sample, in ascending order and padded with -1.

A single-label split has one index for each sample. The functions that read labels here take either form.
"""

import numpy as np

from kilonet.graph.tensor import HostArray

NO_LABEL = -1


def label_pairs(labels: HostArray) -> tuple[HostArray, HostArray]:
    """The sample and the class of every label, by sample."""
    if labels.ndim == 1:
        return np.arange(len(labels)), labels
    samples, places = np.nonzero(labels != NO_LABEL)
    return samples, labels[samples, places]


def multi_hot(labels: HostArray, classes: int) -> HostArray:
    """(samples, classes) float32, with 1 for each of a sample's labels and 0 elsewhere."""
    targets = np.zeros((len(labels), classes), np.float32)
    targets[label_pairs(labels)] = 1
    return targets
