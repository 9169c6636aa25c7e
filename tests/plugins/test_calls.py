"""Optimizations that change how a model is called must leave its gradients as they were."""

import copy
import itertools
from functools import partial

import pytest
import torch
from helpers import built_in
from perfadvisor_plugins.calls import micro_batches
from perfadvisor_plugins.calls.padding_free import best_groups
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from perfadvisor import Training


def with_plugin(name, model):
    """Return a copy of the model with the plugin on, and its training."""
    model = copy.deepcopy(model)
    training = Training(torch.device("cpu"), "script", models=[model], is_real_run=True)
    built_in(name).call("model", model=model, training=training)
    return model, training


def gradients(model, loss):
    model.zero_grad()
    value = loss(model)
    (3 * value).backward()
    return value.detach(), [weight.grad for weight in model.parameters()]


def assert_same(model, changed, loss):
    torch.testing.assert_close(
        gradients(changed, loss), gradients(model, loss), rtol=1e-4, atol=1e-6
    )


def count_rows(layer):
    """Return a list that gets the number of rows of each of the layer's calls with gradients."""
    rows, forward = [], layer.forward

    def counted(inputs):
        rows.extend([len(inputs)] if torch.is_grad_enabled() else [])
        return forward(inputs)

    layer.forward = counted
    return rows


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)

    def forward(self, tokens, labels=None, total=None):
        logits = self.head(self.table(tokens).tanh())
        if labels is None:
            return logits
        pair = logits.flatten(0, 1), labels.flatten()
        if total is None:
            return {"logits": logits, "loss": functional.cross_entropy(*pair)}
        return {"loss": functional.cross_entropy(*pair, reduction="sum") / total}


torch.manual_seed(0)
TOKENS = torch.randint(9, (10, 6))
#: The rows have 0 to 6 labels, so that a mean of the parts' means would be wrong.
LABELS = TOKENS.roll(1).masked_fill(
    torch.arange(6) >= torch.tensor([6, 1, 5, 0, 0, 0, 2, 6, 3, 1])[:, None], -100
)
WEIGHTS = torch.rand(9)
LOSSES = {
    "inner mean": lambda model: model(TOKENS, LABELS)["loss"],
    "inner sum": lambda model: model(TOKENS, LABELS, torch.tensor(24))["loss"],
    "outer": lambda model: functional.cross_entropy(model(TOKENS).view(-1, 9), LABELS.view(-1)),
    "class weights": lambda model: nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)(
        model(TOKENS).flatten(0, 1), LABELS.flatten()
    ),
    "regression": lambda model: functional.mse_loss(model(TOKENS), torch.ones(10, 6, 9)),
    "in-batch negatives": lambda model: functional.cross_entropy(
        (rows := model(TOKENS).mean(1)) @ rows.T, torch.arange(10)
    ),
    "loss and logits": lambda model: (out := model(TOKENS, LABELS))["loss"] + out["logits"].std(),
    "output read later": lambda model: (
        functional.mse_loss(out := model(TOKENS), torch.ones(10, 6, 9)) + out.square().mean()
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_micro_batches_give_the_whole_batchs_gradient(loss):
    model = Tagger()
    split, training = with_plugin("micro_batches=4", model)
    assert_same(model, split, LOSSES[loss])
    rows = count_rows(split.head)
    gradients(split, LOSSES[loss])
    assert max(rows) == 3 and not training.stepped_aside


@pytest.mark.parametrize("loss", ["inner mean", "inner sum", "outer", "regression"])
def test_with_one_of_torchs_losses_each_row_is_computed_once(loss):
    split, _ = with_plugin("micro_batches=4", Tagger())
    gradients(split, LOSSES[loss])
    calls, forward = [], split.head.forward
    split.head.forward = lambda rows: (calls.append(len(rows)), forward(rows))[1]
    gradients(split, LOSSES[loss])
    assert calls == [3, 3, 3, 1]


def test_the_counts_divide_the_batch_size_of_a_batch_sampler():
    sampler = torch.utils.data.BatchSampler(range(120), 32, drop_last=False)
    loader = DataLoader(range(120), batch_sampler=sampler)
    training = Training(torch.device("cpu"), "script", loaders=[loader])
    assert micro_batches.perfadvisor_choices(training) == ["2", "4", "8", "16", "32"]


def test_a_recomputed_part_gets_the_dropout_that_it_had():
    model = nn.Sequential(nn.Linear(4, 1, bias=False), nn.Dropout(0.5))
    split, _ = with_plugin("micro_batches=4", model)
    inputs = torch.rand(32, 4) + 1
    outputs = split(inputs).sum(1)
    outputs.sum().backward()
    torch.testing.assert_close(split[0].weight.grad[0], 2 * inputs[outputs != 0].sum(0))


class OwnLoss(Tagger):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, tokens, labels):
        scores = super().forward(tokens).log_softmax(-1)
        losses = -scores.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return self.reduce(losses, labels >= 0), scores


@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses, mask: losses.mean(),
        lambda losses, mask: losses[mask].mean().float(),
        lambda losses, mask: (losses * mask).sum() / mask.sum(),
        lambda losses, mask: -(-losses * mask).sum() / mask.sum().clamp(min=1),
        lambda losses, mask: (losses * mask).sum() / (mask.float().sum() + 1e-8),
        lambda losses, mask: (losses * mask).sum() / max(mask.sum(), 1),
    ],
)
def test_a_loss_that_is_written_out_is_weighted_by_its_divisor(reduce):
    model = OwnLoss(reduce)
    split, training = with_plugin("micro_batches=4", model)
    assert_same(model, split, lambda model: model(TOKENS, LABELS)[0])
    rows = count_rows(split.head)
    split(TOKENS, LABELS)
    assert rows == [3, 3, 3, 1] and not training.stepped_aside


#: The first rows have equally many labels, so that they alone would pass as a mean over rows.
EVEN_FIRST = LABELS[[0, 7, 0, 3, 4, 5, 1, 2, 6, 8]]


@pytest.mark.parametrize(
    "reduce",
    [
        lambda losses, mask: losses.sum() / mask.sum().clamp(min=1),
        lambda losses, mask: losses.sum() / max(mask.sum(), 1),
        lambda losses, mask: (losses * mask).sum() / int(mask.sum().clamp(min=1)),
        lambda losses, mask: losses.mean() + (losses * mask).sum() / mask.sum().clamp(min=1),
        lambda losses, mask: losses.mean().add_((losses * mask).sum() / mask.sum().clamp(min=1)),
    ],
)
def test_a_batch_runs_whole_if_the_shares_of_its_parts_are_unknown(reduce):
    model = OwnLoss(reduce)
    split, training = with_plugin("micro_batches=4", model)
    assert_same(model, split, lambda model: model(TOKENS, EVEN_FIRST)[0])
    assert "micro_batches" in training.stepped_aside


class Contrastive(Tagger):
    def forward(self, tokens):
        rows = super().forward(tokens).mean(1)
        return functional.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


class Stashing(Tagger):
    def forward(self, tokens):
        self.penalty = self.table(tokens).square().mean()
        return super().forward(tokens)


@pytest.mark.parametrize(
    ("model", "loss", "reason"),
    [
        (Contrastive(), lambda model: model(TOKENS), "in-batch negatives"),
        (nn.Sequential(Tagger(), nn.BatchNorm1d(6)), LOSSES["regression"], "batch norm"),
        (Stashing(), lambda model: model(TOKENS).mean() + model.penalty, "attributes"),
    ],
)
def test_micro_batches_are_refused_where_they_would_be_another_training(model, loss, reason):
    split, training = with_plugin("micro_batches=2", model)
    assert_same(model, split, loss)
    assert reason in training.stepped_aside["micro_batches"]


def saved_values(work):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        work()
    return sum(sizes)


def test_validation_keeps_no_activations_and_can_still_go_backward():
    model = Tagger().eval()
    changed, training = with_plugin("no_grad_validation", model)
    assert saved_values(lambda: changed(TOKENS)) > 0 == saved_values(lambda: changed(TOKENS))
    assert not training.stepped_aside
    assert_same(model, changed, LOSSES["regression"])
    assert "uses gradients" in training.stepped_aside["no_grad_validation"]
    assert saved_values(lambda: changed(TOKENS)) > 0


def test_validation_with_gradients_of_its_inputs_or_its_hooks_is_left_alone():
    changed, training = with_plugin(
        "no_grad_validation", nn.Sequential(nn.Linear(2, 2), nn.Tanh()).eval()
    )
    for _ in range(3):
        inputs = torch.ones(2, 2, requires_grad=True)
        assert torch.autograd.grad(changed(inputs).sum(), inputs)[0].any()
    seen = []
    changed[0].register_forward_hook(lambda _, __, output: seen.append(output))
    changed(torch.ones(2, 2)), changed(torch.ones(2, 2))
    assert all(output.grad_fn for output in seen) and training.stepped_aside


def text_model(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "decoder":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, intermediate_size=32)
        )
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForSequenceClassification(config)


MASK = (torch.arange(400) < torch.tensor([5, 400, 9, 30, 2, 7])[:, None]).long()
IDS = torch.randint(1, 50, MASK.shape) * MASK


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padding_free", "micro_batches=3"])
@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_text_models_keep_their_gradients(kind, name):
    model = text_model(kind)
    labels = IDS.masked_fill(MASK == 0, -100) if kind == "decoder" else torch.arange(6) % 2
    changed, training = with_plugin(name, model)
    assert_same(model, changed, lambda m: m(input_ids=IDS, attention_mask=MASK, labels=labels).loss)
    assert built_in(name).call("in_effect", training=training) and not training.stepped_aside


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 256), nn.Linear(256, 256)

    def forward(self, input_ids, attention_mask):
        return self.mix(self.table(input_ids))


@pytest.mark.parametrize("reads_padding", [False, True])
def test_padding_free_falls_back_if_the_loss_reads_the_padding(reads_padding):
    model = Bag()
    changed, training = with_plugin("padding_free", model)
    weights = torch.ones_like(MASK) if reads_padding else MASK

    def loss(model):
        return (model(IDS, MASK).sum(2) * weights).mean()

    gradients(changed, loss)
    assert bool(training.stepped_aside) is reads_padding
    assert_same(model, changed, loss)


def test_the_groups_are_the_cheapest_of_all():
    lengths = [2, 2, 3, 9, 10, 40, 41]

    def cost(ends, call):
        return sum(call + (b - a) * lengths[b - 1] for a, b in itertools.pairwise([0, *ends]))

    for call in (0, 5, 30, 1000):
        cuts = itertools.chain(*(itertools.combinations(range(1, 7), n) for n in range(7)))
        best = min(cost([*ends, 7], call) for ends in cuts)
        assert cost([group.stop for group in best_groups(lengths, call)], call) == best


INPUTS = torch.randn(12, 128)


def frozen_training(*middle):
    encoder = nn.Sequential(nn.Linear(128, 128), *middle, nn.Tanh()).requires_grad_(False)
    model = nn.Sequential(encoder, nn.Linear(128, 1))
    training = Training(torch.device("cpu"), "script", models=[model], is_real_run=True)
    training.optimizers.append(torch.optim.SGD(model[1].parameters()))
    training.loaders.append(DataLoader(TensorDataset(INPUTS), 4))
    reference = copy.deepcopy(model)
    built_in("cache_frozen").call("phase", name="step", training=training)
    return model, reference, training


def test_a_frozen_encoder_runs_once_for_each_input_in_whatever_batch():
    model, reference, training = frozen_training()
    model(INPUTS), model(INPUTS)
    rows = count_rows(model[0][0])
    for batch in INPUTS[torch.randperm(12)].split(5):
        torch.testing.assert_close(model(batch), reference(batch))
    assert rows == [] and not training.stepped_aside
    torch.testing.assert_close(model(INPUTS + 1), reference(INPUTS + 1))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.Dropout(), "random"), (nn.BatchNorm1d(128), "statistics"), (nn.Softmax(0), "the others")],
)
def test_an_encoder_whose_output_is_not_fixed_is_not_cached(layer, reason):
    model, reference, training = frozen_training(layer)
    for seed in range(3):
        outputs = [(torch.manual_seed(seed), each(INPUTS[seed:]))[1] for each in (model, reference)]
        torch.testing.assert_close(*outputs)
    assert reason in training.stepped_aside["cache_frozen"]


@pytest.mark.parametrize("change", ["moving average", "load", "unfreeze"])
def test_a_cached_encoder_follows_a_change_to_its_weights(change):
    model, reference, _ = frozen_training()
    for _ in range(3):
        model(INPUTS)
    for weight in (model[0][0].weight, reference[0][0].weight):
        if change == "unfreeze":
            weight.requires_grad_()
        else:
            (weight.data if change == "moving average" else weight).mul_(0.5)
    assert_same(reference, model, lambda model: model(INPUTS).sum())


@pytest.mark.parametrize("change", ["none", "load", "moving average"])
def test_frozen_weights_in_16_bits_give_exactly_what_autocast_gives(change):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
    changed, training = with_plugin("half_frozen", model)

    def loss(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(INPUTS[:, :8]).float().square().sum()

    gradients(changed, loss)
    assert built_in("half_frozen").call("in_effect", training=training)
    for weight in (model[1].weight, changed[1].weight) if change != "none" else ():
        (weight.data if change == "moving average" else weight).mul_(0.5)
    built_in("half_frozen").call("phase", name="step", training=training)
    torch.testing.assert_close(gradients(changed, loss), gradients(model, loss), rtol=0, atol=0)
    assert torch.equal(changed(INPUTS[:, :8]), model(INPUTS[:, :8]))
    assert changed.state_dict()["1.weight"].dtype == torch.float32


def test_merged_groups_give_the_same_weights_schedule_and_checkpoint():
    def train(merges):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
        groups = [
            {"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1), "name": name}
            for name, weight in model.named_parameters()
        ]
        optimizer = torch.optim.AdamW(groups)
        # The groups' rates are equal at first, and then some of them part.
        rates = [lambda step, n=n: 1 / (1 + step * (n % 3)) for n in range(20)]
        scheduler, seen = torch.optim.lr_scheduler.LambdaLR(optimizer, rates), []
        optimizer.register_step_post_hook(lambda each, *_: seen.append(len(each.param_groups)))
        for _ in range(4):
            gradients(model, lambda model: model(INPUTS[:, :4]).square().sum())
            if merges:
                assert built_in("merge_groups").call("optimizer_step", optimizer=optimizer)
            else:
                optimizer.step()
            optimizer._opt_called = True
            scheduler.step()
        return model.state_dict(), optimizer.state_dict(), seen

    merged, usual = train(True), train(False)
    torch.testing.assert_close(
        (merged[0], merged[1]["state"]), (usual[0], usual[1]["state"]), rtol=0, atol=0
    )
    assert merged[1]["param_groups"] == usual[1]["param_groups"] and merged[2] == [20] * 4


def test_an_optimizer_that_may_work_by_group_is_not_merged():
    class Clipping(torch.optim.SGD):
        def step(self):
            super().step()

    optimizer = Clipping([{"params": [nn.Parameter(torch.ones(1))]} for _ in range(20)])
    assert built_in("merge_groups").call("optimizer_step", optimizer=optimizer) is None


class Swish(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class ScheduledSwish(nn.Module):
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


@pytest.mark.parametrize(
    ("layer", "is_fused"), [(Swish, True), (QuickGelu, False), (ScheduledSwish, False)]
)
def test_only_a_fixed_formula_for_one_of_torchs_activations_is_replaced(layer, is_fused):
    model = nn.Sequential(nn.Linear(128, 4), layer())
    changed, _ = with_plugin("fused_activation", model)
    assert (type(changed(INPUTS).grad_fn).__name__ == "SiluBackward0") is is_fused
    assert_same(model, changed, lambda model: model(INPUTS).sum())


def test_sparse_dropout_drops_at_the_same_rate_and_sees_new_values():
    features = (torch.rand(500, 500) < 0.05).float()
    with built_in("sparse_dropout").call("phase", name="forward"):
        outputs = [functional.dropout(features, 0.25) for _ in range(3)]
        assert built_in("sparse_dropout").call("in_effect")
        features.numpy()[0] = 1
        assert 300 < functional.dropout(features, 0.25)[0].count_nonzero() < 450
    assert not torch.equal(outputs[1], outputs[2])
    assert outputs[2].unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs(outputs[2][1:].sum() / features[1:].sum() - 1) < 0.03


class Keeping(nn.Module):
    def forward(self, inputs):
        self.features = inputs * 2
        return inputs


@pytest.mark.parametrize("way", ["attribute", "hook"])
def test_an_encoder_whose_inner_results_are_read_is_not_cached(way):
    model, _, training = frozen_training(Keeping() if way == "attribute" else nn.Identity())
    if way == "hook":
        keep = partial(lambda name, layer, _, output: setattr(layer, name, output * 2), "features")
        model[0][1].register_forward_hook(keep)
    for rows in (INPUTS, INPUTS, INPUTS.flip(0)):
        model(rows)
        torch.testing.assert_close(model[0][1].features, model[0][0](rows) * 2)
    assert "hooks or attributes" in training.stepped_aside["cache_frozen"]


def test_only_the_rows_that_are_new_go_through_a_cached_encoder():
    model, reference, _ = frozen_training()
    model(INPUTS[:9]), model(INPUTS[:9])
    rows = count_rows(model[0][0])
    torch.testing.assert_close(model(INPUTS), reference(INPUTS))
    assert rows == [3]


def test_validation_sees_adapters_that_were_merged_into_frozen_weights():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
    changed, _ = with_plugin("half_frozen", model)
    with torch.autocast("cpu", torch.bfloat16):
        changed(INPUTS[:, :8])
        for each in (model, changed):
            each.eval()[1].weight.data += 1
        assert torch.equal(changed(INPUTS[:, :8]), model(INPUTS[:, :8]))


def test_micro_batches_fall_back_when_batch_norm_begins_to_train():
    model = nn.Sequential(nn.Linear(128, 4), nn.BatchNorm1d(4).eval())
    split, training = with_plugin("micro_batches=4", model)
    for _ in range(2):
        assert not training.stepped_aside
        assert_same(model, split, lambda model: model(INPUTS).pow(3).sum())
        model.train(), split.train()
    assert "batch norm" in training.stepped_aside["micro_batches"]


def test_micro_batches_wait_for_the_loss_scale_if_the_model_turns_fp16_on_itself():
    class Small(Tagger):
        def forward(self, *inputs):
            with torch.autocast("cpu", torch.float16):
                return super().forward(*inputs)

    def loss(model):
        return model(TOKENS, LABELS, torch.tensor(2.0**22))["loss"] * 2**20

    split, _ = with_plugin("micro_batches=2", model := Small())
    torch.testing.assert_close(gradients(split, loss), gradients(model, loss), rtol=0, atol=5e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_with_a_replaced_forward_and_its_copy_can_be_scripted():
    changed, _ = with_plugin("fused_activation", nn.Sequential(nn.Linear(128, 4), Swish()))
    expected = changed(INPUTS)
    for model in (changed, copy.deepcopy(changed)):
        torch.testing.assert_close(torch.jit.script(model)(INPUTS), expected)
    assert type(changed(INPUTS).grad_fn).__name__ == "SiluBackward0"


@pytest.mark.parametrize(
    "name", ["freeze_unused", "merge_groups", "cache_frozen", "accumulation_off", "more_envs"]
)
def test_a_script_without_an_optimizer_is_not_taken_for_one_that_has_yet_to_step(name):
    training = Training(torch.device("cpu"), "script", models=[nn.Linear(2, 2)])
    assert built_in(name).call("unavailable", training=training) is None
    training.backward_passes = 1
    assert built_in(name).call("unavailable", training=training)
