import torch
from torch.nn.functional import scaled_dot_product_attention

from perfadvisor.measure.numerics import BITS, NOISE
from perfadvisor.worker.checking.rounding import Rounding, round_in_place


def test_it_rounds_as_the_types_do_but_keeps_the_range():
    values = torch.linspace(1, 5, 999) * torch.tensor([[1.0], [-1.0]])
    for name, kind in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        round_in_place(tiny := values * 2.0**-60, BITS[name])
        assert ((tiny * 2.0**60) == values.to(kind).float()).float().mean() > 0.99


def test_only_rounded_activations_predict_the_error_of_attention_over_tokens_that_are_alike():
    torch.manual_seed(0)
    tokens = torch.randn(4, 1, 1, 64) + 0.1 * torch.randn(4, 1, 64, 64)
    weights, arriving = torch.randn(3, 64, 64) / 8, torch.randn(4, 1, 1, 64)

    def queries_gradient(weights):
        weights = weights.clone().requires_grad_()
        output = scaled_dot_product_attention(*(tokens @ each for each in weights))
        return torch.autograd.grad((output * arriving).sum(), weights)[0][0]

    exact, disturbed = (
        queries_gradient(weights),
        weights * (1 + NOISE["bf16"] * torch.randn(3, 64, 64)),
    )
    with torch.autocast("cpu", torch.bfloat16):
        error = (queries_gradient(weights) - exact).norm()
    assert error > 4 * (queries_gradient(disturbed) - exact).norm()
    with Rounding(BITS["bf16"], lambda: True):
        control = queries_gradient(disturbed)
    assert 0.5 < error / (control - exact).norm() < 2


def test_the_control_has_the_error_of_a_cpus_layer_norm_over_many_rows():
    torch.manual_seed(0)
    norm, rows, arriving = torch.nn.LayerNorm(32), torch.randn(512, 32), torch.rand(512, 32)

    def bias_gradient(rows):
        return torch.autograd.grad(norm(rows), norm.bias, arriving.to(rows))[0]

    exact = bias_gradient(rows)
    with Rounding(BITS["bf16"], lambda: True):
        control = bias_gradient(rows)
    error = (bias_gradient(rows.bfloat16()) - exact).norm()
    assert error < 2 * (control - exact).norm() + 0.01 * exact.norm()


def test_a_layer_norm_without_weights_is_left_alone():
    rows = torch.randn(4, 8, requires_grad=True)
    with Rounding(BITS["bf16"], lambda: True):
        torch.nn.functional.layer_norm(rows, [8])[0, 0].backward()
    assert rows.grad[0].any()
