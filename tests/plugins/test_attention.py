"""`sdpa` and `chunked_loss`, which go by what a model computes."""

import copy
import math
import pickle

import pytest
import torch
from helpers import built_in
from perfadvisor_plugins.layers import chunked_loss
from torch import nn
from torch.nn import functional as F

from perfadvisor import Training

B, H, T, D = 3, 2, 6, 4
LATER = torch.ones(T, T, dtype=torch.bool).triu(1)
PADDING = torch.arange(T) >= torch.tensor([6, 4, 0]).view(B, 1, 1, 1)


class Mixer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.into, self.drop = mix, nn.Linear(H * D, 3 * H * D), nn.Dropout(0.0)
        self.bias, self.heat = nn.Parameter(torch.randn(H, T, T)), nn.Parameter(torch.rand(H, 1, 1))
        self.register_buffer("later", LATER.clone())

    def forward(self, x):
        q, k, v = self.into(x).view(B, T, 3, H, D).permute(2, 0, 3, 1, 4)
        return self.mix(self, q, k, v)


def in_place(m, q, k, v):
    scores = torch.matmul(q, k.transpose(-2, -1))
    scores /= math.sqrt(D)
    scores += m.bias
    scores.masked_fill_(m.later, torch.finfo(scores.dtype).min)
    return torch.matmul(m.drop(F.softmax(scores.float(), dim=-1).type_as(v)), v).view(B, -1)


def by_bmm(m, q, k, v):
    q, k, v = (each.reshape(B * H, T, D) for each in (q, k, v))
    scores = torch.bmm(q, k.transpose(1, 2)).view(B, H, T, T) + m.bias
    return torch.bmm(scores.view(B * H, T, T).softmax(2), v)


def by_einsum(m, q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    scores = torch.einsum("nqhd,nkhd->nhqk", [q, k]).masked_fill(PADDING, -1e20)
    return torch.einsum("nhql,nlhd->nqhd", [torch.softmax(scores / 3, dim=3), v])


def weights_too(m, q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.square().mean()


def kept(m, q, k, v):
    m.weights = (q @ k.mT).softmax(-1)
    return m.weights @ v


ATTENTION = {
    "causal": lambda m, q, k, v: (
        m.drop(F.softmax((q @ k.mT * 0.5).masked_fill(m.later, -math.inf), -1)) @ v
    ),
    "rows that are all hidden": lambda m, q, k, v: (
        (q @ k.mT + m.bias).masked_fill(PADDING, -1e9).softmax(-1) @ v
    ),
    "where": lambda m, q, k, v: torch.where(~m.later, 2 * (q @ k.mT), -1e4).softmax(-1) @ v,
    "learned scale": lambda m, q, k, v: (q @ k.mT / m.heat).softmax(dim=-1).matmul(v),
    "ellipsis": lambda m, q, k, v: torch.einsum(
        "...jd,...ij->...id", v, torch.einsum("...jd, ...id -> ...ij", k, q).softmax(-1)
    ),
    "relative positions": lambda m, q, k, v: (q @ k.mT + q @ v.mT).softmax(-1) @ v,
    "in place": in_place,
    "bmm": by_bmm,
    "einsum": by_einsum,
}
LOOK_ALIKES = {
    "over the queries": lambda m, q, k, v: (q @ k.mT).softmax(-2) @ v,
    "sigmoid": lambda m, q, k, v: (q @ k.mT).sigmoid() @ v,
    "capped": lambda m, q, k, v: (q @ k.mT).tanh().softmax(-1) @ v,
    "masked afterwards": lambda m, q, k, v: ((q @ k.mT).softmax(-1) * ~m.later) @ v,
    "filled with zero": lambda m, q, k, v: (q @ k.mT).masked_fill(m.later, 0).softmax(-1) @ v,
    "turned": lambda m, q, k, v: v.mT @ (q @ k.mT).softmax(-1),
    "weights in the loss": weights_too,
    "weights kept": kept,
    "weights returned": lambda m, q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w),
}


def turned_on(name, model, run, is_real_run=False):
    plugin = built_in(name)
    training = Training(torch.device("cpu"), "script", models=[model], is_real_run=is_real_run)
    plugin.call("setup", training=training)
    plugin.call("model", model=model, training=training)
    with plugin.call("watch", training=training):
        run(model)
    plugin.call("phase", name="step", training=training)
    return lambda hook, **more: plugin.call(hook, training=training, **more)


def outcome(model, run):
    model.zero_grad()
    torch.manual_seed(1)
    output = run(model)
    output.sin().sum().backward()
    return output, [weight.grad for weight in model.parameters()]


def operators_of(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("form", ATTENTION)
def test_each_way_to_write_attention_is_fused_and_gives_the_same(form):
    plain, x = Mixer(ATTENTION[form]), torch.randn(B, T, H * D)
    ask = turned_on("sdpa", fused := copy.deepcopy(plain), lambda m: m(x))
    torch.testing.assert_close(
        *(outcome(m, lambda m: m(x)) for m in (fused, plain)), atol=1e-4, rtol=1e-4
    )
    assert ask("in_effect") and not ask("unavailable") and "test_attention.py:" in ask("detail")
    assert "aten::scaled_dot_product_attention" in operators_of(lambda: fused(x))


@pytest.mark.parametrize("form", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(form):
    model, x = Mixer(LOOK_ALIKES[form]), torch.randn(B, T, H * D)
    ask = turned_on("sdpa", model, lambda m: m(x))
    assert ask("unavailable") and not ask("in_effect") and "forward" not in vars(model)


def test_dropout_and_a_causal_mask_are_passed_on_and_a_changed_mask_is_followed(monkeypatch):
    model, x, calls = Mixer(ATTENTION["causal"]), torch.randn(B, T, H * D), []
    model.drop.p = 0.25
    ask = turned_on("sdpa", model, lambda m: m(x), is_real_run=True)
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(a[3:]) or attend(*a, **k)
    )
    for _ in range(2):
        ask("phase", name="forward")
        model(x)
        model.later[3, 0] = True
    assert calls[0] == (None, 0.25, True)
    assert calls[1][1:] == (0.25, False) and torch.equal(calls[1][0][0, 0], ~model.later)


def test_fused_attention_compiles_whole_and_can_be_switched_off():
    plain, x = Mixer(in_place), torch.randn(B, T, H * D)
    ask, graphs = turned_on("sdpa", fused := copy.deepcopy(plain), lambda m: m(x)), []
    compiled = torch.compile(fused, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(x), plain(x))
    assert "scaled_dot_product_attention" in graphs[0].code and "softmax" not in graphs[0].code
    ask("switch")()
    assert not ask("in_effect") and "forward" not in vars(fused)


def test_torchs_own_layer_stops_computing_weights_that_nobody_reads():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(8, 2)

        def forward(self, x, late=False):
            output, weights = self.layer(x, x, x)
            return output + weights.square().sum() if late else output

    plain, x = Net(), torch.randn(T, B, 8)
    turned_on("sdpa", fused := copy.deepcopy(plain), lambda m: m(x))
    assert "aten::scaled_dot_product_attention" in operators_of(lambda: fused(x))
    torch.testing.assert_close(fused(x, late=True), plain(x, late=True))


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, **options)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow
def test_a_hugging_face_model_gets_its_own_switch():
    model, ids = llama(attn_implementation="eager"), torch.randint(50, (B, T))
    ask = turned_on("sdpa", model, lambda m: m(ids))
    assert model.config._attn_implementation == "sdpa" and ask("in_effect")
    assert not any("forward" in vars(each) for each in model.modules())
    ask("switch")()
    assert model.config._attn_implementation == "eager" and not ask("in_effect")


IDS = torch.randint(50, (B, T), generator=torch.Generator().manual_seed(0))
LOSSES = {
    "flat": lambda m: F.cross_entropy(
        m(IDS).view(-1, 50), IDS.view(-1), ignore_index=int(IDS[0, 0])
    ),
    "shifted": lambda m: nn.CrossEntropyLoss(label_smoothing=0.1)(
        m(IDS)[..., :-1, :].contiguous().float().view(B * (T - 1), -1), IDS[:, 1:].flatten()
    ),
    "turned": lambda m: F.cross_entropy(m(IDS).transpose(1, 2), IDS, reduction="sum") / 9,
}


@pytest.fixture
def small_heads(monkeypatch):
    monkeypatch.setattr(chunked_loss, "MIN_VALUES", 1)
    monkeypatch.setitem(chunked_loss.CHUNK_VALUES, "cpu", 200)


@pytest.mark.usefixtures("small_heads")
@pytest.mark.parametrize("form", [*LOSSES, "tied, in a Hugging Face model"])
def test_a_loss_in_chunks_is_the_same_and_keeps_no_logits(form):
    plain, run = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)), LOSSES.get(form)
    if run is None:
        plain, run = llama(tie_word_embeddings=True), lambda m: m(IDS, labels=IDS).loss
    ask = turned_on("chunked_loss", chunked := copy.deepcopy(plain), run)
    torch.testing.assert_close(outcome(chunked, run), outcome(plain, run))
    assert ask("in_effect") and "in chunks of" in ask("detail")
    torch.testing.assert_close(outcome(copy.deepcopy(chunked), run), outcome(plain, run))
    assert form not in LOSSES or b"perfadvisor" not in pickle.dumps(chunked)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        run(chunked)
    logits = [shape for shape in shapes if shape[-1:] == (50,) and shape != (8, 50)]
    assert max(shape.numel() for shape in logits) <= 250


@pytest.mark.usefixtures("small_heads")
def test_logits_that_are_read_are_refused_or_if_late_computed():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))

    def with_accuracy(m):
        logits = m(IDS)
        return F.cross_entropy(logits.flatten(0, 1), IDS.flatten()), logits.argmax(-1)

    assert "reads the logits" in turned_on("chunked_loss", model, with_accuracy)("unavailable")
    expected, ask = with_accuracy(model), turned_on("chunked_loss", model, LOSSES["flat"])
    torch.testing.assert_close(with_accuracy(model), expected)
    assert not ask("in_effect") and torch.is_tensor(model(IDS))


@pytest.mark.gpu
@pytest.mark.usefixtures("small_heads")
def test_ligers_kernels_give_the_same_loss():
    pytest.importorskip("liger_kernel")
    plain, ids = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).cuda(), IDS.cuda()

    def run(m):
        return F.cross_entropy(m(ids).view(-1, 50), ids.view(-1))

    ask = turned_on("chunked_loss", chunked := copy.deepcopy(plain), run)
    torch.testing.assert_close(outcome(chunked, run), outcome(plain, run), atol=1e-4, rtol=1e-4)
    assert "Liger" in ask("detail")
