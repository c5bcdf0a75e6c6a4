"""What NVRTC makes of ResNet-50's GEMMs for an H100, as benchmarks/kernel_counts.py counts it."""

import re
from collections import Counter, defaultdict

import pytest

from benchmarks.kernel_counts import H100, counts_of, gemms_of
from kilonet.backends.cuda.launchers.tiles import WGMMA_TILES
from tests.support.compiling import compiled
from tests.support.kernels import properties_of

pytestmark = pytest.mark.slow

# The epilogues of commit d841589, by the kernel and the tile's columns.
FIRST_EPILOGUES = {
    ("conv_forward.cu", 128): 1805,
    ("conv_forward.cu", 64): 1048,
    ("conv_backward_input.cu", 128): 4781,
    ("conv_backward_input.cu", 64): 2580,
}


@pytest.fixture(autouse=True)
def _shared_cubins(monkeypatch):
    monkeypatch.setattr("benchmarks.kernel_counts.compile_cubin", compiled)


@pytest.fixture(scope="module")
def gemms():
    return list(gemms_of("resnet50"))


def has_prologue(gemm):
    return bool(dict(gemm.module.defines).get("PROLOGUE"))


def assert_lean_main_loop(gemm):
    counts = counts_of(gemm.module, gemm.tile)
    assert 1 < counts.per_hmma <= (6.5 if has_prologue(gemm) else 3.5), gemm
    assert not counts.spilled_bytes and counts.warps_per_sm >= 8, gemm


def test_the_counts_are_for_the_simulators_h100():
    assert properties_of("H100") == H100


def test_the_main_loops_use_tensor_cores_and_never_divide(gemms):
    """Checks each kernel variant on the tile that most of its launches use."""
    by_variant = defaultdict(Counter)
    for gemm in gemms:
        by_variant[gemm.module.file, has_prologue(gemm), gemm.is_pointwise][gemm.module, gemm.tile] += 1
    assert len(by_variant) == 10
    for (module, tile), _ in (kernels.most_common(1)[0] for kernels in by_variant.values()):
        loop = "".join(counts_of(module, tile).loop)
        assert all(name in loop for name in ("HMMA.16816.F32.BF16", "LDSM", "LDGSTS.E.BYPASS.128")), module
        assert not re.search(r"MUFU|CALL", loop), f"{module} divides in its main loop"
        assert loop.index("HMMA") < loop.rindex("LDGSTS"), f"{module} has no copies among its HMMAs"


def test_a_pointwise_layer_has_few_instructions_for_each_hmma(gemms):
    pointwise = [gemm for gemm in gemms if gemm.is_pointwise]
    assert len(pointwise) == 3 * 37
    for gemm in pointwise:
        assert_lean_main_loop(gemm)


def test_so_it_has_on_the_wgmma_tile():
    gemms = (gemm for gemm in gemms_of("resnet50", wgmma=True) if gemm.is_pointwise and gemm.tile == WGMMA_TILES[0])
    variants = {(gemm.module.file, has_prologue(gemm)): gemm for gemm in gemms}
    assert len(variants) == 5
    for gemm in variants.values():
        assert_lean_main_loop(gemm)


def test_the_epilogues_at_a_k_of_64_are_a_third_shorter_than_at_first(gemms):
    short = [gemm for gemm in gemms if gemm.k == 64]
    assert {(gemm.module.file, gemm.tile.columns) for gemm in short} == set(FIRST_EPILOGUES)
    for module, tile, *_ in short:
        assert counts_of(module, tile).epilogue <= 2 / 3 * FIRST_EPILOGUES[module.file, tile.columns], module
