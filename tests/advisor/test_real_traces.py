"""Figures from Holistic Trace Analysis, Kineto and nsys-ai; the diagnoses are model-labelled."""

import gzip
from pathlib import Path

import pytest
from helpers import SHARED
from traces import advise, ids

TRACES = SHARED / "traces"
pytestmark = pytest.mark.skipif(not TRACES.exists(), reason="needs the traces beside the checkout")


@pytest.mark.parametrize(
    ("name", "steps", "figures", "first"),
    [
        ("v100_resnet50_workers0", 6, (39.43, 59.36, None), ["input_bound", "no_mixed_precision"]),
        ("v100_resnet50_workers4", 6, (23.35, 74.21, None), ["no_mixed_precision"]),
        ("a100_ddp_rank0of2", 3, (76.16, 17.51, 15.61), ["launch_bound"]),
        ("a100_rank3of8", 6, (16.36, 60.56, 46.24), ["exposed_communication"]),
        ("sampled_rank0of128", 2, (55.21, 17.20, 14.95), ["exposed_communication"]),
        ("sampled_rank1of128", 2, (52.89, 22.09, 19.93), ["exposed_communication"]),
        ("legacy_resnet50_nosteps", 0, (81.32, 18.40, None), "start-up"),
        ("mi250_toy", 2, (98.33, 1.24, None), "too short"),
    ],
)
def test_the_reference_figures_and_diagnoses(name, steps, figures, first):
    result = advise(TRACES / f"{name}.json.gz")
    ours = result.gpu.idle_percent, result.gpu.compute_percent, result.gpu.overlap_percent
    assert (result.steps, ours) == (steps, pytest.approx(figures, abs=0.01))
    if isinstance(first, str):
        assert not result.findings and first in result.warnings[-1]
    else:
        assert ids(result)[: len(first)] == first
        assert ("input_bound" in ids(result)) == ("input_bound" in first)
    if kineto := {"workers0": (177.592, 33.37), "workers4": (141.068, 0.84)}.get(name[-8:]):
        # Kineto leaves out the moment between two steps.
        assert result.step_ms == pytest.approx(kineto[0], abs=0.05)
        assert result.loader_wait_percent == pytest.approx(kineto[1], abs=0.01)
    assert "/tmp" not in result.to_json()


def test_the_rank_with_more_compute_is_the_straggler():
    result = advise(*sorted(TRACES.glob("sampled_*"), reverse=True))
    assert (result.straggler, ids(result)[0]) == (1, "straggler")
    assert [round(2 * rank.compute_ms) for rank in result.ranks] == [210, 272]


def test_the_nsight_sums():
    gpu = advise(TRACES / "nsys_mfu_2gpu.sqlite").gpu
    sums = gpu.kernels, round(gpu.kernel_ms, 2), round(gpu.exposed_communication_ms, 2)
    assert sums == (4010, 535.20, 25.40)


def test_the_idle_h200_is_explained_and_graphs_are_not_advised_twice():
    Path("h200.sqlite").write_bytes(
        gzip.decompress((SHARED / "gpu/h200_amp_nhwc.sqlite.gz").read_bytes())
    )
    assert ids(advise("h200.sqlite"))[0] == "gpu_idle"
    assert ids(advise(SHARED / "gpu/h200_cuda_graphs.json.gz")) == []
