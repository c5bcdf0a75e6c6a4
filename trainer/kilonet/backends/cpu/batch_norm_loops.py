"""Batch norm's reductions, on matrices of pixels by channels."""

import numpy as np

from kilonet.backends.cpu.compiling import compiled
from kilonet.graph.tensor import HostArray


@compiled
def sum_values_and_squares(x: HostArray, sums: HostArray) -> None:
    """Adds each channel's sum of x and of x^2 to the float64 `sums`, four pixels at a time to save loads and stores."""
    values, squares, in_fours = sums[0], sums[1], len(x) // 4 * 4
    for pixel in range(0, in_fours, 4):
        four = x[pixel : pixel + 4]
        for c in range(x.shape[1]):
            p, q, r, s = np.float64(four[0, c]), np.float64(four[1, c]), np.float64(four[2, c]), np.float64(four[3, c])
            values[c] += (p + q) + (r + s)
            squares[c] += (p * p + q * q) + (r * r + s * s)
    for pixel in range(in_fours, len(x)):
        for c in range(x.shape[1]):
            values[c] += x[pixel, c]
            squares[c] += np.float64(x[pixel, c]) ** 2


@compiled
def sum_gradients(x: HostArray, g: HostArray, mean: HostArray, sums: HostArray) -> None:
    """Adds each channel's sum of g and of g * (x - mean) to the float64 `sums`, four pixels at a time."""
    plain, weighted, in_fours = sums[0], sums[1], len(x) // 4 * 4
    for pixel in range(0, in_fours, 4):
        xs, gs = x[pixel : pixel + 4], g[pixel : pixel + 4]
        for c in range(x.shape[1]):
            first = gs[0, c] * (xs[0, c] - mean[c]) + gs[1, c] * (xs[1, c] - mean[c])
            second = gs[2, c] * (xs[2, c] - mean[c]) + gs[3, c] * (xs[3, c] - mean[c])
            plain[c] += (gs[0, c] + gs[1, c]) + (gs[2, c] + gs[3, c])
            weighted[c] += first + second
    for pixel in range(in_fours, len(x)):
        for c in range(x.shape[1]):
            plain[c] += g[pixel, c]
            weighted[c] += g[pixel, c] * (x[pixel, c] - mean[c])
