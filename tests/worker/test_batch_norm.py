import pytest
import torch
from torch.nn.functional import batch_norm

from perfadvisor.worker.checking import batch_norm as checked


@pytest.mark.parametrize("is_harmless", [True, False])
def test_the_long_sum_is_left_out_of_the_check_only_while_its_error_is_small(
    is_harmless, monkeypatch
):
    plain = torch.rand(16, 8, 80, 80, generator=torch.Generator().manual_seed(0)).round() + 0.3
    last = plain.contiguous(memory_format=torch.channels_last)
    expected, own = (batch_norm(each, None, None, training=True) for each in (plain, last))
    if not (error := float((own - expected).norm() / expected.norm())):
        pytest.skip("this torch sums both layouts alike")
    monkeypatch.setattr(checked, "HARMLESS_ERROR", error * (2 if is_harmless else 0.5))
    monkeypatch.setattr(checked, "has_compiled", lambda: False)  # as other tests may have
    mean, variance = torch.zeros(8), torch.ones(8)
    with checked.accurate_batch_norm():
        found = batch_norm(last, mean, variance, training=True)
    assert torch.equal(found, expected if is_harmless else own)
    assert found.stride() == last.stride() and mean.tolist() == pytest.approx([0.08] * 8, rel=0.02)
