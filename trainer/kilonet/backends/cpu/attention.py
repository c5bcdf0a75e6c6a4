"""Attention, for one head of one image at a time, and within that for one block of queries and one of keys.

A block of scores is held transposed, as keys by queries. Softmax then runs down its columns, with a query in each SIMD
lane, so the order of summation does not depend on the vectors' width.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from kilonet.backends.base import Call
from kilonet.backends.cpu.binding import Binder, bind
from kilonet.backends.cpu.compiling import compiled, contiguous, inlined, strided_call
from kilonet.backends.cpu.expression_code import Summation
from kilonet.backends.cpu.expression_loop import ExpressionLoop, Total, clear
from kilonet.backends.cpu.gemm import gemm
from kilonet.backends.cpu.packing import pack
from kilonet.backends.cpu.simd import sum_step
from kilonet.backends.cpu.staging import Staging
from kilonet.backends.cpu.threads import Chunk, partition_rows, split
from kilonet.graph.expressions import exp, variable
from kilonet.graph.ops.attention import Attention, AttentionBackward, AttentionOp
from kilonet.graph.tensor import HostArray, Tensor, ceil_div, round_up

# The longest side of a block. Backward keeps two blocks in L2.
_BLOCK_TOKENS = 208


class _Head:
    """One head of one image, and the scratch memory of the thread that computes it."""

    def __init__(self, binder: Binder, op: AttentionOp, thread: int, index: int) -> None:
        self._binder, self._op, self._thread = binder, op, thread
        self._image, self._head = divmod(index, op.heads)
        self.log_sum_exp = binder.array(op.log_sum_exp)[self._image, self._head]
        self.staging = Staging(binder.scratch, thread)

    def of(self, tensor: Tensor) -> HostArray:
        """The head's matrices of tokens by channels in that tensor, as floats: three in `qkv`, and one in `y`."""
        op = self._op
        image: HostArray = self._binder.array(tensor)[self._image]
        matrices = image.reshape(op.tokens, -1, op.heads, op.head_width)[:, :, self._head].swapaxes(0, 1)
        return self.staging.written(matrices) if tensor in self._binder.outputs else self.staging.read(matrices)

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """Each pair of a block of queries and a block of keys. A query's keys come in order."""
        tokens = self._op.tokens
        length = round_up(ceil_div(tokens, ceil_div(tokens, _BLOCK_TOKENS)), 16)
        spans = list(split(slice(0, tokens), length))
        return product(spans, spans)

    def scratch(self, name: str, rows: int, columns: int) -> HostArray:
        return self._binder.scratch.padded_rows((name, self._thread), rows, columns)[:, :columns]

    def sums(self, length: int) -> HostArray:
        return self._binder.scratch.take(("sums", self._thread), length, dtype=np.float64)

    def multiply(self, left: HostArray, right: HostArray, out: HostArray, accumulate: bool = False) -> list[Call]:
        panels = self._binder.scratch.panels_for(("right", self._thread), right)
        return [pack(right, panels), gemm(left, panels, out, accumulate)]


def _by_heads(binder: Binder, op: AttentionOp, calls_for: Callable[[_Head], Iterator[Call]]) -> list[Call]:
    def calls_for_head(chunk: Chunk) -> list[Call]:
        head = _Head(binder, op, binder.threads.thread_of(chunk.task), chunk.rows.start)
        return head.staging.around(*calls_for(head))

    tasks = partition_rows(op.y.shape[0] * op.heads, op.tokens * (op.tokens + op.head_width))
    return [binder.threads.parallel(binder.threads.in_chunks(tasks, 1, calls_for_head))]


@bind.register
def _bind_forward(op: Attention, binder: Binder) -> list[Call]:
    weight = exp((variable(0) - variable(1)) * op.scale)
    exponentiate = ExpressionLoop([weight], 2, [Total(weight, Summation.NARROW)])

    def calls_for(head: _Head) -> Iterator[Call]:
        (q, k, v), (y,) = head.of(op.qkv), head.of(op.y)
        for queries, keys in head.blocks():
            scores = head.scratch("left", len(k[keys]), len(q[queries]))
            (largest,), totals = head.scratch("copy", 1, scores.shape[1]), head.sums(scores.shape[1])
            values = head.scratch("out", *y[queries].shape)
            yield from head.multiply(k[keys], q[queries].T, scores)
            yield from (strided_call(_column_maxima, scores, largest), clear(totals))
            yield exponentiate.call([scores, largest], [scores, totals])
            yield from head.multiply(scores.T, v[keys], values)
            block = largest, totals, values, binder.float_type(op.scale)
            yield strided_call(_merge_block, *block, y[queries], head.log_sum_exp[queries], keys.start == 0)

    return _by_heads(binder, op, calls_for)


@bind.register
def _bind_backward(op: AttentionBackward, binder: Binder) -> list[Call]:
    score, dp, log_sum_exp, mean_dp = map(variable, range(4))
    probability = exp(score * op.scale - log_sum_exp)
    differentiate = ExpressionLoop([probability, probability * (dp - mean_dp) * op.scale], input_count=4)

    def calls_for(head: _Head) -> Iterator[Call]:
        (q, k, v), (dq, dk, dv), (y,), (dy,) = map(head.of, (op.qkv, op.dqkv, op.y, op.dy))
        (means,) = head.scratch("copy", 1, op.tokens)
        yield strided_call(_row_products, dy, y, means)
        for queries, keys in head.blocks():
            p, ds = (head.scratch(name, len(k[keys]), len(q[queries])) for name in ("left", "out"))
            yield from head.multiply(k[keys], q[queries].T, p)
            yield from head.multiply(v[keys], dy[queries].T, ds)
            yield differentiate.call([p, ds, head.log_sum_exp[queries], means[queries]], [p, ds])
            yield from head.multiply(p, dy[queries], dv[keys], queries.start > 0)
            yield from head.multiply(ds, q[queries], dk[keys], queries.start > 0)
            yield from head.multiply(ds.T, k[keys], dq[queries], keys.start > 0)

    return _by_heads(binder, op, calls_for)


@compiled
def _column_maxima(scores: HostArray, largest: HostArray) -> None:
    """Takes four rows at a time, to save loads and stores. A NaN may be passed over, as exp will keep it."""
    maxima, last = contiguous(largest), len(scores) - 1
    for query in range(len(maxima)):
        maxima[query] = -np.inf
    for key in range(0, len(scores), 4):
        p, q = contiguous(scores[key]), contiguous(scores[min(key + 1, last)])
        r, s = contiguous(scores[min(key + 2, last)]), contiguous(scores[min(key + 3, last)])
        for query in range(len(maxima)):
            maxima[query] = _larger(maxima[query], _larger(_larger(p[query], q[query]), _larger(r[query], s[query])))


@inlined
def _larger(first: Any, second: Any) -> Any:
    """One instruction, unlike `max`."""
    return first if first > second else second


@compiled
def _merge_block(
    largest: HostArray,
    totals: HostArray,
    values: HostArray,
    scale: Any,
    y: HostArray,
    log_sum_exp: HostArray,
    is_first: bool,
) -> None:
    """Makes y and log_sum_exp cover one more block of keys, from the sums of its weights and of its weighted values."""
    real = y.dtype.type
    for query in range(len(y)):
        own, out, added = largest[query] * scale, contiguous(y[query]), contiguous(values[query])
        if is_first:
            log_sum_exp[query], share = own + np.log(totals[query]), real(1 / totals[query])
            for c in range(len(out)):
                out[c] = added[c] * share
        else:
            top = max(own, log_sum_exp[query])
            old, new = np.exp(log_sum_exp[query] - top), np.exp(own - top)
            total = old + new * totals[query]
            log_sum_exp[query], kept, share = top + np.log(total), real(old / total), real(new / total)
            for c in range(len(out)):
                out[c] = out[c] * kept + added[c] * share


@compiled
def _row_products(first: HostArray, second: HostArray, out: HostArray) -> None:
    for token in range(len(out)):
        total, left, right = out.dtype.type(0), contiguous(first[token]), contiguous(second[token])
        for c in range(len(left)):
            total = sum_step(total, left[c] * right[c])
        out[token] = total
