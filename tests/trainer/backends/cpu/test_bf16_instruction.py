"""The GEMMs that use `vdpbf16ps`, on a processor that need not have it.

Each test starts an interpreter, as the vectors' width is fixed when the backend is imported.
"""

import os
import platform
import re
import subprocess
import sys

import pytest

from tests.support.commands import REPOSITORY

pytestmark = pytest.mark.slow


def output_of(function, **variables):
    script = f"from {__name__} import {function.__name__}; {function.__name__}()"
    return subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | variables, cwd=REPOSITORY, text=True
    )


def by_intels_definition(floats, left, right, addend):
    """The instruction's pseudocode, but for its flushing of subnormal values, which the test does not have."""
    builder = floats.builder
    for shift in (16, 0):
        moved, sixteen = (left.type([count] * floats.lanes) for count in (shift, 16))
        halves = (builder.shl(builder.lshr(pairs, moved), sixteen) for pairs in (left, right))
        addend = floats.multiply_add(*(builder.bitcast(half, floats.type) for half in halves), addend)
    return addend


def check_convolutions_in_pairs():
    from kilonet.backends.cpu import simd

    simd.VECTOR_BYTES, simd.REGISTERS, simd.HAS_BF16_PRODUCTS = 64, 32, True
    from kilonet.backends.cpu import gemm

    gemm.multiply_add_pairs = by_intels_definition
    from tests.support.kernels import conv_ops, random_values, run_op
    from tests.trainer.backends.cpu import test_bf16 as bf16

    for shape in *bf16.SHAPES[:5], (3, 33, 35, 130, 98, 1, 1, 0, 1), (2, 40, 41, 8, 2, 1, 2, 0, 1):
        bf16.check_convolution(bf16.BACKEND, *shape)
    for shape in bf16.SHAPES[:2]:
        bf16.check_fused_convolution(bf16.BACKEND, *shape)
        for op in conv_ops(*shape):
            values, backends = random_values(op, bf16.BACKEND.storage), (bf16.BACKEND, bf16.CpuBackend(bf16.BF16))
            assert len({run_op(op, backend, values)[op.outputs()[0]].tobytes() for backend in backends}) == 1
    assert {signature[0].dtype.name for signature in gemm._gemm.signatures} == {"uint32", "float64"}
    print(bf16.BACKEND.description)


def test_convolutions_in_pairs_with_the_instruction_replaced_by_its_definition():
    """The compiler splits vectors that are wider than the processor's, so all the rest is AVX-512's own code."""
    assert output_of(check_convolutions_in_pairs) == "cpu (bf16 by vdpbf16ps, 512-bit vectors, 2 threads)\n"


def print_assembly():
    import numpy as np

    from kilonet.backends.cpu import bf16, gemm

    pairs = np.zeros((1, 1), bf16.PAIR)
    gemm.gemm(pairs, gemm.as_panels(pairs), np.zeros((1, 1), np.float32))
    print(*gemm._gemm.inspect_asm().values())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="numba compiles only for its own architecture")
def test_compiled_for_zen_4_each_inner_loop_has_the_instruction_and_no_spill(tmp_path):
    processor = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx,+avx512f,+avx512bf16"}
    assembly = output_of(print_assembly, NUMBA_CACHE_DIR=str(tmp_path), **processor)
    loops = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", assembly, re.MULTILINE)]
    inner = [body for body in loops if "vdpbf16ps" in body]
    # Six rows by one to four vectors, each with and without a mask.
    assert sorted(body.count("vdpbf16ps") for body in inner) == [6, 6, 12, 12, 18, 18, 24, 24]
    for body in inner:
        assert "%rsp" not in body and "%ymm" not in body, body
        # Beside the products, only the loads of both operands and a mask's comparison touch a vector.
        vectors = body.count("vdpbf16ps") // 6
        assert len(re.findall(r"^\tv", body, re.MULTILINE)) <= 6 * vectors + 6 + vectors + 1, body
