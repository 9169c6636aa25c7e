"""Live advice. Each planted cost is a sleep, or many times the rest, so noise cannot hide it."""

import gc
import json
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from helpers import perfadvisor, python, result_of, squeezed
from torch import nn
from torch.utils.checkpoint import checkpoint

import perfadvisor as api
from perfadvisor.findings import Outside
from perfadvisor.measure.between_steps import ObservedRun, locator, split_time
from perfadvisor.protocol import Lap
from perfadvisor.worker.profiling.messages import Frame, Padding, Sample, Watched
from perfadvisor.worker.profiling.padding import add_padding, candidates

HEAD = "import copy, sys, time, torch\nfrom torch import nn\n"


def advise_script(source, *flags):
    Path("train.py").write_text(HEAD + textwrap.dedent(source))
    command = ["--allow-unprotected", *flags, "--", sys.executable, "train.py"]
    return result_of("advise", *command)


def profiled(model, loss_of, steps=12):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, fused=True)
    with api.profile() as result:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    return result


def finding(result, name):
    return next((each for each in result.findings if each.id == name), None)


def test_the_guilty_line_is_first_and_is_shown_with_its_text():
    inputs = torch.ones(1500, 1000)

    def loss_of(model):
        dropped = nn.functional.dropout(inputs)
        return model(dropped[:8]).sum()

    result = profiled(nn.Linear(1000, 2), loss_of)
    first = result.findings[0]
    assert (first.id, first.where.text) == ("hot_line", "dropped = nn.functional.dropout(inputs)")
    assert "aten::bernoulli_" in first.evidence and result.lines[0].where == first.where
    assert f"test_lines.py:{first.where.line}" in "".join(str(result).split())
    assert sum(box.ms for box in result.flame if not box.depth) <= result.step_ms * 1.001
    assert "dropout(inputs)" in result._repr_html_()


def test_backward_work_is_charged_to_the_forward_line_and_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(4, 1000), nn.Linear(1000, 1000)

        def forward(self, inputs):
            hidden = self.small(inputs)
            return self.large(hidden)

    result = profiled(Net(), lambda model: model(torch.ones(200, 4)).sum())
    line, module = result.lines[0], result.modules[0]
    assert (line.where.text, module.name) == ("return self.large(hidden)", "large (Linear)")
    assert line.backward_ms > line.host_ms / 2
    weights = 4 * (5 * 1000 + 1001 * 1000)
    assert (result.memory.weights, result.memory.gradients) == (weights, weights)
    assert 4 * 200 * 1000 <= result.memory.activations <= 3 * 4 * 200 * 1000


def test_a_python_loop_comes_before_its_symptoms():
    def loss_of(model):
        state = model(torch.ones(4))
        for _ in range(300):
            state = state * 0.5
            state = state.tanh()
        return state.sum()

    first = profiled(nn.Linear(4, 4), loss_of).findings[0]
    assert first.title == "A Python loop" and "about 300 iterations" in first.evidence


class Attention(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.layer = how, nn.Linear(8, 8)

    def forward(self, inputs):
        rows = self.layer(inputs)
        if self.how == "fused":  # with dropout, a CPU runs the same operators inside it
            return nn.functional.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.1)
        if self.how == "gate":
            gates = (inputs @ inputs.new_ones(8, 256)).softmax(-1)
            return gates @ rows
        scores = torch.einsum("bid,bjd->bij", rows, rows)
        weights = scores.softmax(-1)
        return weights @ rows


@pytest.mark.parametrize("how", ["by hand", "fused", "gate"])
def test_attention_is_known_by_what_it_computes(how):
    result = profiled(Attention(how), lambda model: model(torch.ones(8, 256, 8)).sum())
    found = finding(result, "manual_attention")
    expected = "weights = scores.softmax(-1)" if how == "by hand" else None
    assert (found and found.where.text) == expected


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_memory_to_spare(reentrant):
    def loss_of(model):
        inputs = torch.ones(200, 500, requires_grad=True)
        return checkpoint(model, inputs, use_reentrant=reentrant).sum()

    model = nn.Sequential(nn.Linear(500, 500), nn.Tanh(), nn.Linear(500, 500), nn.Tanh())
    assert (
        "checkpoint(model" in finding(profiled(model, loss_of), "needless_checkpointing").where.text
    )


def test_what_matters_only_on_a_gpu_is_one_line_at_the_end():
    def loss_of(model):
        loss = model(torch.ones(4)).sum()
        loss.item()
        return loss

    result = profiled(nn.DataParallel(nn.Linear(4, 4)), loss_of)
    if not torch.cuda.is_available():
        assert {each.id for each in result.gpu_findings} == {"host_sync", "data_parallel"}
        assert not finding(result, "host_sync") and "On a GPU, also check:" in str(result)
    assert all(each.saving_percent >= 2 for each in result.findings)


def test_a_graph_break_is_named_with_its_line():
    def passes(model, inputs):
        hidden = model(inputs).sin()
        torch._dynamo.graph_break()
        return hidden.cos().sum()

    compiled = torch.compile(passes, backend="eager")
    try:
        result = profiled(nn.Linear(4, 4), lambda model: compiled(model, torch.ones(5000, 4)))
    finally:
        torch._dynamo.reset()
        torch._dynamo.utils.graph_break_reasons.clear()
        torch._dynamo.utils.counters.clear()
    [found] = [f for f in result.findings + result.minor_findings if f.id == "graph_breaks"]
    assert found.where.text == "torch._dynamo.graph_break()"


def test_a_block_trains_as_usual_and_leaves_no_patch():
    def train(block):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        with block as result:
            for inputs in torch.utils.data.DataLoader(torch.randn(30, 4), 2, shuffle=True):
                optimizer.zero_grad()
                model(inputs).sum().backward()
                optimizer.step()
                schedule.step()
        optimizer.step()
        return model.state_dict(), result

    def patched():
        return nn.Module.__call__, nn.Module.__init__, torch.autograd.backward, torch.save

    before, (weights, result) = patched(), train(api.profile())
    assert patched() == before and sys.gettrace() is None
    torch.testing.assert_close(weights, train(torch.enable_grad())[0], rtol=0, atol=0)
    assert list(result.phases_ms) == [
        "data",
        "zero_grad",
        "forward",
        "backward",
        "optimizer",
        "other",
    ]
    with pytest.raises(api.Failure, match="saw 2 training steps, and needs 3"):
        profiled(nn.Linear(1, 1), lambda model: model(torch.ones(1)).sum(), steps=2)
    with pytest.raises(ZeroDivisionError), api.profile() as unfinished:
        _ = 1 / 0
    assert patched() == before and "No result yet" in str(unfinished)


@pytest.mark.parametrize("steps", [4, 5, 7, 8])
def test_a_short_block_has_its_lines(steps):
    result = profiled(nn.Linear(1, 1), lambda m: time.sleep(0.02) or m(torch.ones(1)).sum(), steps)
    assert "time.sleep" in result.findings[0].where.text


def test_a_block_gives_way_to_the_users_own_profiler(capsys):
    schedule = torch.profiler.schedule(wait=3, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        result = profiled(nn.Linear(1, 1), lambda m: theirs.step() or m(torch.ones(1)).sum())
    assert "another profiler" in squeezed(capsys.readouterr().err) and "No result" in str(result)
    assert "aten::linear" in {each.key for each in theirs.key_averages()}


@pytest.mark.slow
def test_a_worker_that_is_forked_meanwhile_is_not_traced_and_a_last_validation_counts():
    started = []

    def note(_):
        started.append(gc.isenabled() and sys.gettrace() is None)

    class States(torch.utils.data.Dataset):
        def __getitem__(self, _):
            return started[0]

    def loss_of(model):
        with torch.no_grad():
            if len(states) < 5:
                forking = {
                    "num_workers": 1,
                    "multiprocessing_context": "fork",
                    "worker_init_fn": note,
                }
                states.extend(torch.utils.data.DataLoader(States(), None, sampler=[0], **forking))
        return model(torch.ones(1)).sum()

    states, model = [], nn.Linear(1, 1)
    with api.profile() as result:
        for _ in range(15):
            loss_of(model).backward()  # and no optimizer, though others are alive
        model(torch.ones(1))
        time.sleep(0.3)
    assert states == [True] * 5
    assert result.whole_run.outside[0].where.text == "time.sleep(0.3)"


@pytest.mark.slow
def test_a_rollout_in_eval_mode_comes_first_and_an_average_is_part_of_the_step():
    result, done = advise_script(
        """
        model = nn.Sequential(nn.Linear(8, 8))
        model.average = copy.deepcopy(model[0]).requires_grad_(False)
        optimizer = torch.optim.Adam(model[0].parameters())
        for _ in range(30):
            model.eval()
            for _ in range(10):
                with torch.no_grad():
                    model(torch.ones(8))
                time.sleep(0.02)
            model.train()
            for _ in range(30):
                optimizer.zero_grad()
                model(torch.ones(8)).sum().backward()
                optimizer.step()
                model.average.load_state_dict(model[0].state_dict())
        """,
        *("--budget", 100, "--html", "page.html"),
    )
    first, *others = result["findings"]
    assert (first["id"], first["where"]["text"]) == ("outside_step", "time.sleep(0.02)")
    assert all(each["max_speedup"] < 1.5 for each in others)
    rollout = result["whole_run"]["outside"][0]
    assert (rollout["kind"], rollout["every_steps"]) == ("periodic", 30)
    assert "72 trained parameters" in result["header"]["Model"]
    assert result["header"]["Left out"].endswith("and saving")
    assert "Not seen" in done.stdout and "Flame graph" in Path("page.html").read_text()


@pytest.mark.slow
def test_a_slow_transform_in_a_worker_and_the_end_of_a_long_epoch_are_seen():
    result, _ = advise_script(
        """
        class Blur:
            def __call__(self, row):
                time.sleep(0.01)
                return row
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 200_000
            def __getitem__(self, index):
                row = torch.ones(8)
                return Blur()(row)
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for _ in range(5):
            for inputs in torch.utils.data.DataLoader(Rows(), 2, num_workers=1):
                model(inputs).sum().backward()
                optimizer.step()
            torch.save(model.state_dict(), "model.pt")
        """
    )
    first, slowest = result["findings"][0], result["loading"][0]
    assert (first["id"], first["where"]["text"]) == ("input_bound", "time.sleep(0.01)")
    assert slowest["name"] == "Blur" and slowest["percent"] > 80
    every = {each["kind"]: each["every_steps"] for each in result["whole_run"]["outside"]}
    assert every["saving"] == 100_000


@pytest.mark.slow
def test_what_a_trace_cannot_show_is_tried():
    result, _ = advise_script(
        """
        class Net(nn.Linear):
            def forward(self, inputs):
                time.sleep(0.02 * torch.is_anomaly_enabled())
                return super().forward(inputs)
        torch.autograd.set_detect_anomaly(True)
        model = Net(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for _ in range(300):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        """
    )
    found = {each["id"]: each for each in result["findings"]}
    assert found["anomaly_detection"]["optimizations"] == ["anomaly_off"]


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [True, False])
def test_an_all_reduce_in_every_accumulation_step(syncs):
    Path("train.py").write_text(
        HEAD
        + textwrap.dedent(f"""
        import contextlib, torch.distributed as distributed
        def train(rank):
            meeting = "file://{Path.cwd()}/meet"
            distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(500, 500))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
            for _ in range(140):
                for part in range(3):
                    with contextlib.nullcontext() if {syncs} or part == 2 else model.no_sync():
                        model(torch.ones(500)).sum().backward()
                optimizer.step()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
        """)
    )
    result, _ = result_of("advise", "--allow-unprotected", "--", sys.executable, "train.py")
    found = [each for each in result["findings"] if each["id"] == "synced_accumulation"]
    assert ["3 times" in each["evidence"] for each in found] == [True] * syncs


LENGTHS = torch.tensor([2, 3, 10, 5])
REAL = torch.arange(10) < LENGTHS[:, None]
IDS = torch.arange(40).view(4, 10) + 5


@pytest.mark.parametrize(
    ("inputs", "share"),
    [
        ({"attention_mask": REAL.long(), "input_ids": IDS}, 0.5),
        ({"attention_mask": REAL.flip(1)}, 0.5),
        ({"src_key_padding_mask": ~REAL}, 0.5),
        ({"mask": torch.where(REAL, 0, -torch.inf)[:, None, None]}, 0.5),
        ((~REAL,), 0.5),
        ((IDS * REAL,), 0.5),
        ({"batch": {"ids": torch.where(REAL, IDS, 50256).flip(1)}}, 0.5),
        (((IDS * REAL).T,), 0.5),
        ((IDS * REAL, 0 * IDS, REAL.long()), 0.5),
        ((IDS, (~REAL).long(), torch.ones_like(IDS)), 0),
        ((torch.ones(4, 10, dtype=torch.cfloat),), 0),
        ({"input_ids": IDS, "labels": torch.where(REAL, IDS, -100)}, 0),
        ({"input_ids": IDS, "token_type_ids": (~REAL).long()}, 0),
        ({"ids": IDS, "mask": torch.ones(10, 10).tril()}, 0),
        ((torch.randint(3, (64, 64), generator=torch.Generator().manual_seed(0)),), 0),
        ((torch.stack([torch.arange(60) // 6, torch.arange(60) % 9]),), 0),  # a graph's edges
    ],
)
def test_padding_is_read_from_masks_and_pad_ids(inputs, share):
    add_padding(found := Padding(), list(candidates("", inputs)))
    assert found.tokens - found.real == share * found.tokens and bool(found.source) == bool(share)


def watching(pauses, steps, before=10, epoch=None):
    """`pauses` has, by step, the seconds of each kind."""
    laps, samples = [], []
    for step in range(steps):
        kinds = dict(pauses.get(step, {}))
        laps.append(Lap({"forward": 0.009, "other": 0.001 + kinds.pop("", 0)}, kinds))
        stack = [Frame("train.py", 9, "main", True)]
        samples += [Sample(step, kind, stack, True, s) for kind, s in pauses.get(step, {}).items()]
    return ObservedRun(before, epoch, [Watched(laps, samples, 0, 0.0, Padding(), 0)])


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (watching({n: {"": 0.5} for n in (40, 90, 140)}, 150), [("periodic", 0.5, 50)]),
        (watching({490: {"saving": 5}}, 600), [("saving", 5, 500)]),
        (watching({3: {"": 5}}, 600), []),
        (watching({n: {"": 0.02} for n in (7, 31, 38, 90)}, 100), []),  # stalls of the machine
        (watching({n: {"": 0.04} for n in range(3, 100, 4)}, 100), [("periodic", 0.04, 4)]),
        (
            watching({20: {"validation": 3, "epoch_start": 1}}, 300, epoch=400),
            [("validation", 3, 400), ("epoch_start", 1, 400)],
        ),
    ],
)
def test_the_whole_run_counts_each_pause_by_how_often_it_comes(seen, expected):
    run = split_time(seen, locator())
    found = [(each.kind, round(each.seconds, 6), each.every_steps) for each in run.outside]
    assert (found, run.step_ms) == (expected, pytest.approx(10))
    assert run.steps_percent == pytest.approx(50 if expected else 100)
    assert run.speedup(2) == pytest.approx(4 / 3 if expected else 2)


def test_work_that_outlasts_the_watch_is_a_lower_bound():
    seen = watching({}, 90)
    seen.overdue = Sample(0, "validation", [], True, 4.0)
    run = split_time(seen, locator())
    assert run.outside == [Outside("validation", 4.0, 100, 1, is_finished=False)]
    assert "when the time ran out" in run.unseen


CELLS = [
    ("markdown", "# Training"),
    (
        "code",
        "%matplotlib inline\n!pip install \\\n  nothing\n%env PAUSE=0.02\nimport os, time, torch",
    ),
    ("code", "%%bash\nexit 1"),
    (
        "code",
        "%%time\nmodel = torch.nn.Linear(2, 2)\nhalf = (5\n% 3)\n"
        "optimizer = torch.optim.AdamW(model.parameters())",
    ),
    (
        "code",
        "for step in range(60):\n    time.sleep(float(os.environ['PAUSE']))\n"
        "    model(torch.ones(half)).sum().backward()\n    optimizer.step()\ndisplay(step)",
    ),
]


def write_notebook(cells=CELLS, start=""):
    cells = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]
    Path("my work").mkdir(exist_ok=True)
    Path("my work/train.ipynb").write_text(start + json.dumps({"cells": cells, "nbformat": 4}))
    return ["--allow-unprotected", "--", "my work/train.ipynb"]


@pytest.mark.slow
def test_a_notebook_is_advised_by_cell_and_line():
    result, done = result_of("advise", *write_notebook(start="\ufeff"))
    where = result["findings"][0]["where"]
    assert (where["file"], where["cell"], where["line"]) == ("my work/train.ipynb", 5, 2)
    assert "train.ipynb, cell 5, line 2 time.sleep(" in squeezed(done.stdout)
    assert result["header"]["Not run"].endswith(": 3")


@pytest.mark.slow
def test_a_ladder_names_a_notebooks_edit_and_leaves_it_alone():
    command = write_notebook()
    before = Path(command[-1]).read_bytes()
    flags = ["--opt", "fused_adam", "--no-measure", "--patch", "p.diff"]
    result, done = result_of("ladder", *flags, *command)
    [edit] = result["edits"]
    assert (edit["cell"], edit["line"], edit["code"]) == (4, 5, "AdamW(..., fused=True)")
    assert "train.ipynb, cell 4, line 5" in done.stdout and Path(command[-1]).read_bytes() == before


def test_a_broken_notebook_is_refused():
    done = perfadvisor(
        "advise", *write_notebook([*CELLS[:2], ("code", "\nif"), *CELLS[2:]]), code=1
    )
    assert "cell 3, line 2: invalid syntax" in squeezed(done.stderr)
    assert (
        "not a valid notebook" in perfadvisor("ladder", *write_notebook(start="{"), code=2).stderr
    )


def test_a_notebook_runs_as_people_write_them():
    cells = [
        "from __future__ import annotations\nimport asyncio, os",
        "folder = 'in here'\nos.mkdir(folder)",
        "pip install nothing",
        "ls",
        "%%writefile helper.py\nANSWER: int = 42",
        "  import helper\n  def later(x: Unknown): pass",
        "%run helper.py\n%env WHERE=$folder\n%cd {folder}  # a comment\nawait asyncio.sleep(0)",
        "files = !ls\ntext = '''\n%kept\n'''\nprint(helper.ANSWER, ANSWER, files, text.strip())",
        "print(os.environ['WHERE'] == os.path.basename(os.getcwd()))",
    ]
    notebook = write_notebook([("code", cell) for cell in cells])[-1]
    done = python("-m", "perfadvisor.worker.notebook", notebook, cold=True)
    assert done.stdout.split() == ["42", "42", "[]", "%kept", "True"]
