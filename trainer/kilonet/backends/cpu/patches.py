"""Loops between images and the patch matrix, whose row p holds all that output pixel p of one group sees."""

from kilonet.backends.cpu.binding import compiled
from kilonet.graph.tensor import HostArray

# Output rows and columns, kernel rows and columns, stride, padding, the group's first channel and its channel count.
PatchShape = tuple[int, int, int, int, int, int, int, int]


@compiled
def gather(x: HostArray, patches: HostArray, first_pixel: int, shape: PatchShape) -> None:
    rows, columns, kernel_rows, kernel_columns, stride, pad, first_channel, group_channels = shape
    _, height, width, channels = x.shape
    source, target, line = x.ravel(), patches.ravel(), kernel_columns * group_channels
    for index in range(len(patches)):
        image, place = divmod(first_pixel + index, rows * columns)
        top, left = place // columns * stride - pad, place % columns * stride - pad
        first_tap, end_tap = min(max(-left, 0), kernel_columns), max(min(width - left, kernel_columns), 0)
        for r in range(kernel_rows):
            start = (index * kernel_rows + r) * line
            inside = 0 <= top + r < height
            if not inside or end_tap - first_tap < kernel_columns:
                _clear(target, start, line)
            if inside:
                origin = ((image * height + top + r) * width + left) * channels + first_channel
                # Without groups, the taps of a kernel row are one run of memory.
                taps_a_run = max(end_tap - first_tap, 1) if group_channels == channels else 1
                for s in range(first_tap, end_tap, taps_a_run):
                    _copy(
                        source, origin + s * channels, target, start + s * group_channels, taps_a_run * group_channels
                    )


@compiled
def scatter_add(patches: HostArray, dx: HostArray, first_pixel: int, shape: PatchShape) -> None:
    """The transpose of `gather`."""
    rows, columns, kernel_rows, kernel_columns, stride, pad, first_channel, group_channels = shape
    _, height, width, channels = dx.shape
    source, target, line = patches.ravel(), dx.ravel(), kernel_columns * group_channels
    for index in range(len(patches)):
        image, place = divmod(first_pixel + index, rows * columns)
        top, left = place // columns * stride - pad, place % columns * stride - pad
        first_tap, end_tap = max(-left, 0), min(width - left, kernel_columns)
        taps_a_run = max(end_tap - first_tap, 1) if group_channels == channels else 1
        for r in range(max(-top, 0), min(height - top, kernel_rows)):
            start = (index * kernel_rows + r) * line
            origin = ((image * height + top + r) * width + left) * channels + first_channel
            for s in range(first_tap, end_tap, taps_a_run):
                _add(source, start + s * group_channels, target, origin + s * channels, taps_a_run * group_channels)


# max(index, 0) tells the compiler that no index counts from the end, and only then does it vectorise.
@compiled
def _clear(target: HostArray, start: int, length: int) -> None:
    start = max(start, 0)
    for i in range(length):
        target[start + i] = 0


@compiled
def _copy(source: HostArray, origin: int, target: HostArray, start: int, length: int) -> None:
    origin, start = max(origin, 0), max(start, 0)
    for i in range(length):
        target[start + i] = source[origin + i]


@compiled
def _add(source: HostArray, origin: int, target: HostArray, start: int, length: int) -> None:
    origin, start = max(origin, 0), max(start, 0)
    for i in range(length):
        target[start + i] += source[origin + i]
