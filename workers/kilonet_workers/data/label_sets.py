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


def from_pairs(samples: HostArray, classes: HostArray, length: int) -> HostArray:
    """The rows of `length` samples, from pairs that may repeat and come in any order."""
    samples, classes = np.divmod(np.unique(samples.astype(np.int64) << 32 | classes), 1 << 32)
    counts = np.bincount(samples, minlength=length)
    labels = np.full((length, counts.max(initial=1)), NO_LABEL, np.int32)
    labels[np.arange(labels.shape[1]) < counts[:, None]] = classes
    return labels


def multi_hot(labels: HostArray, classes: int) -> HostArray:
    """(samples, classes) float32, with 1 for each of a sample's labels and 0 elsewhere."""
    targets = np.zeros((len(labels), classes), np.float32)
    targets[label_pairs(labels)] = 1
    return targets


def label_counts(labels: HostArray) -> list[int]:
    """How many samples have no label, one label, two labels, and so on."""
    return [int(count) for count in np.bincount(np.bincount(label_pairs(labels)[0], minlength=len(labels)))]


def describe_label_counts(counts: list[int]) -> str:
    mean = np.average(range(len(counts)), weights=counts)
    return (
        f"an image has up to {len(counts) - 1}, and {mean:.2f} on average; {counts[0]:,} of {sum(counts):,} have none"
    )


def strata(labels: HostArray) -> HostArray:
    """One class for each sample, to stratify by: the rarest of its labels. Samples with none get a further class."""
    if labels.ndim == 1:
        return labels
    counts = np.append(np.bincount(label_pairs(labels)[1]), len(labels) + 1)  # the last is the padding's
    rarest = labels[np.arange(len(labels)), counts[labels].argmin(axis=1)]
    return np.asarray(rarest % len(counts))
