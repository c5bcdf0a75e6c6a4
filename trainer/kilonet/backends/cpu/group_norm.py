"""Group norm, one image at a time. Sums are in float64, first over each channel's pixels and then over a group."""

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, inlined
from kilonet.backends.cpu.layer_norm import add_parameter_gradients, vector_or
from kilonet.graph.ops.group_norm import GroupNorm, GroupNormBackward
from kilonet.graph.tensor import HostArray, Tensor


@bind.register
def _bind_forward(op: GroupNorm, binder: Binder) -> list[Call]:
    arrays = [_images(binder, op.x), _images(binder, op.y), binder.array(op.moments), _sums(binder, op.moments)]
    scale, bias = vector_or(binder, op.scale, 1, op.x), vector_or(binder, op.bias, 0, op.x)
    return [binder.by_rows(_forward, arrays, scale, bias, op.x.channels // op.groups, op.epsilon)]


@bind.register
def _bind_backward(op: GroupNormBackward, binder: Binder) -> list[Call]:
    images, sums = [_images(binder, tensor) for tensor in (op.x, op.dy, op.dx)], _sums(binder, op.moments)
    arrays = [*images, binder.array(op.moments), binder.array(op.means), sums]
    by_images = binder.by_rows(_backward, arrays, vector_or(binder, op.scale, 1, op.x), op.x.channels // op.groups)
    return [by_images, *add_parameter_gradients(binder, op, sums)]


def _images(binder: Binder, tensor: Tensor) -> HostArray:
    """The tensor's array as images by pixels by channels."""
    return binder.array(tensor).reshape(tensor.shape[0], -1, tensor.channels)


def _sums(binder: Binder, moments: Tensor) -> HostArray:
    """Scratch memory for two sums of each channel of each image."""
    return binder.scratch.take("parameter sums", *moments.shape, dtype=np.float64)


@inlined
def _clear(sums: HostArray) -> None:
    for c in range(sums.shape[1]):
        sums[0, c] = sums[1, c] = 0


@compiled
def _forward(
    x: HostArray,
    y: HostArray,
    moments: HostArray,
    sums: HostArray,
    scale: HostArray,
    bias: HostArray,
    width: int,
    epsilon: float,
) -> None:
    for image in range(len(x)):
        _image_moments(x[image], moments[image], sums[image], width, epsilon)
        mean, inverse_std = moments[image, 0], moments[image, 1]
        for pixel in range(x.shape[1]):
            for c in range(x.shape[2]):
                y[image, pixel, c] = (x[image, pixel, c] - mean[c]) * inverse_std[c] * scale[c] + bias[c]


@compiled
def _image_moments(x: HostArray, moments: HostArray, sums: HostArray, width: int, epsilon: float) -> None:
    """Each group is summed about its first value, so that a large mean cannot cancel its variance."""
    (pixels, channels), origin = x.shape, moments[0]
    for c in range(channels):
        origin[c] = x[0, c - c % width]
    _clear(sums)
    for pixel in range(pixels):
        for c in range(channels):
            distance = np.float64(x[pixel, c] - origin[c])
            sums[0, c] += distance
            sums[1, c] += distance * distance
    for first in range(0, channels, width):
        offset = square = 0.0
        for c in range(first, first + width):
            offset, square = offset + sums[0, c], square + sums[1, c]
        offset, square = offset / (pixels * width), square / (pixels * width)
        mean, inverse_std = origin[first] + offset, 1 / np.sqrt(square - offset * offset + epsilon)
        for c in range(first, first + width):
            moments[0, c], moments[1, c] = mean, inverse_std


@compiled
def _backward(
    x: HostArray,
    dy: HostArray,
    dx: HostArray,
    moments: HostArray,
    means: HostArray,
    sums: HostArray,
    scale: HostArray,
    width: int,
) -> None:
    for image in range(len(x)):
        _image_means(x[image], dy[image], moments[image], means[image], sums[image], scale, width)
        mean, inverse_std, mean_g, mean_g_xhat = moments[image, 0], moments[image, 1], means[image, 0], means[image, 1]
        for pixel in range(x.shape[1]):
            for c in range(x.shape[2]):
                g, xhat = dy[image, pixel, c] * scale[c], (x[image, pixel, c] - mean[c]) * inverse_std[c]
                dx[image, pixel, c] = inverse_std[c] * (g - mean_g[c] - xhat * mean_g_xhat[c])


@compiled
def _image_means(
    x: HostArray, dy: HostArray, moments: HostArray, means: HostArray, sums: HostArray, scale: HostArray, width: int
) -> None:
    """Sets `means`, and the two rows of `sums` to the image's shares of dscale and dbias."""
    pixels, channels = x.shape
    _clear(sums)
    for pixel in range(pixels):
        for c in range(channels):
            sums[0, c] += dy[pixel, c] * ((x[pixel, c] - moments[0, c]) * moments[1, c])
            sums[1, c] += dy[pixel, c]
    for first in range(0, channels, width):
        sum_g = sum_g_xhat = 0.0
        for c in range(first, first + width):
            sum_g, sum_g_xhat = sum_g + scale[c] * sums[1, c], sum_g_xhat + scale[c] * sums[0, c]
        for c in range(first, first + width):
            means[0, c], means[1, c] = sum_g / (pixels * width), sum_g_xhat / (pixels * width)
