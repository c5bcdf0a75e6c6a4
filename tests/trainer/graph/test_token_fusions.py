"""The passes for transformers and ConvNeXts, on random graphs of the ops that they rewrite."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kilonet import nn
from kilonet.backends.cuda.target import cuda_target
from kilonet.graph.tensor import MemorySpace
from kilonet.runtime.costs import StepCosts
from tests.support.networks import random_batch, replica_of

WIDTH = 6


class Scale(nn.Module):
    def __init__(self):
        self.gamma = nn.Parameter(np.full(WIDTH, 0.5))

    def forward(self, x):
        return self.gamma * x


# Each kind of step: its module, and what it computes from that and two earlier values.
STEPS = {
    "linear": (lambda: nn.Linear(WIDTH, WIDTH), lambda module, a, b: module(a)),
    "depthwise": (lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), lambda module, a, b: module(a)),
    "norm": (lambda: nn.LayerNorm(WIDTH), lambda module, a, b: module(a)),
    "sum": (nn.Identity, lambda module, a, b: b + a),
    "dropped sum": (lambda: nn.DropPath(0.3), lambda module, a, b: b + module(a)),
    "dropout": (lambda: nn.Dropout(0.3), lambda module, a, b: module(a)),
    "scaled sum": (Scale, lambda module, a, b: b + module(a)),
    "gate": (nn.GlobalAvgPool, lambda module, a, b: a * module(b)),
}


class Program(nn.Module):
    """Each step reads the latest value and an earlier one."""

    def __init__(self, steps, token):
        self.steps, self.token = steps, token
        self.stem, self.head = nn.Conv2d(3, WIDTH, 2, stride=2), nn.Linear(WIDTH, 7)
        self.parts, self.pool = nn.ModuleList([STEPS[kind][0]() for kind, _ in steps]), nn.GlobalAvgPool()

    def forward(self, x):
        values = [nn.to_tokens(self.stem(x))]
        for module, (kind, back) in zip(self.parts, self.steps, strict=True):
            values.append(STEPS[kind][1](module, values[-1], values[max(len(values) - 1 - back, 0)]))
        return self.head(self.pool(values[-1]) if self.token is None else nn.take_token(values[-1], self.token))


steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 4)), min_size=2, max_size=9)
tokens = st.sampled_from([None, 0, 2])


@settings(max_examples=12)
@given(steps, tokens)
def test_fusion_changes_no_gradient(steps, token):
    found = []
    for fusion in (True, False):
        replica = replica_of(Program(steps, token), size=4, fusion=fusion, reduce="fp32")
        replica.accumulate(*random_batch(3, 4), 3)
        found.append(replica.gradients())
    for name, expected in found[1].items():
        np.testing.assert_allclose(found[0][name], expected, rtol=1e-9, atol=1e-12, err_msg=name)


@settings(max_examples=100)
@given(steps, tokens)
def test_a_bf16_plan_writes_each_tensor_once_and_before_it_is_read(steps, token):
    replica = replica_of(Program(steps, token), size=4, batch=3)
    plan = StepCosts(replica.network, replica.recipe, cuda_target("bf16")).plan
    written = set(plan.graph.inputs)
    for op in plan.ops:
        inputs, outputs = ({x for x in side if x.space is MemorySpace.ARENA} for side in (op.inputs(), op.outputs()))
        assert inputs <= written and written.isdisjoint(outputs)
        written |= outputs
