"""Tokens, which are an image with one row: (N, 1, T, C)."""

from kilonet.graph.ops.layout import ConcatFunction, SliceFunction
from kilonet.graph.ops.resample import ResampleFunction
from kilonet.graph.ops.reshape import ToPixelsFunction, ToTokensFunction
from kilonet.nn.arguments import Size, pair, whole
from kilonet.nn.value import Traced, Value, call


def to_tokens(x: Traced) -> Value:
    """An image's pixels as tokens, row by row."""
    return call(ToTokensFunction(), x)


def to_pixels(tokens: Traced, like: Traced) -> Value:
    """Tokens as an image with the height and width of `like`."""
    return call(ToPixelsFunction(), tokens, like)


def prepend_token(tokens: Traced, token: Traced) -> Value:
    """Puts a token before the others. A parameter of shape (1, 1, C), such as a class token, goes to every image."""
    return call(ConcatFunction(axis="tokens"), token, tokens)


def take_token(tokens: Traced, index: int) -> Value:
    """One token, as (N, 1, 1, C). A negative index counts from the end."""
    return call(SliceFunction(start=index, stop=index + 1 or None, axis="tokens"), tokens)


def resample_positions(embedding: Traced, grid: Size, like: Traced, prefix: int = 0) -> Value:
    """A position embedding for the pixels of `like`, from one for a `grid` of that size, as timm resamples it.

    The embedding is (1, prefix + rows * columns, C). Its first `prefix` tokens, such as the class token's, are kept.
    """
    return call(ResampleFunction(grid=pair("grid", grid), prefix=whole("prefix", prefix, 0)), embedding, like)
