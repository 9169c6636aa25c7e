import dataclasses
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import built_in

from perfadvisor import Training
from perfadvisor.protocol import Observation, Option, ScriptFacts, Site, Status
from perfadvisor.results.cards import Card
from perfadvisor.script.editing.ways import Plan, advise, ways_of
from perfadvisor.worker.checking.check import Check

BEFORE = """\
from torch import nn, optim
from torch.backends import cudnn

cudnn.benchmark = False
def build():
    return Net()
model = build().to("cpu")  # größe
größe = 1; loader = DataLoader(
    rows,
    batch_size=(4),  # (four)
)
other = DataLoader(rows, num_workers=0, **options)
sgd = optim.SGD(model.parameters(), lr=0.1)
for batch in loader:
\tloss = judge(
\t\tmodel(batch))"""
AFTER = """\
from torch import nn, optim
from torch.backends import cudnn
import torch

cudnn.benchmark = True
def build():
    return Net()
model = build().to("cpu")  # größe
model.to(memory_format=torch.channels_last)
größe = 1; loader = DataLoader(
    rows,
    batch_size=(4),  # (four)
    num_workers=3,
    persistent_workers=True,
)
other = DataLoader(rows, num_workers=3, **{"persistent_workers": True, **options})
sgd = optim.SGD(model.parameters(), lr=0.1, fused=True)
for batch in loader:
\twith torch.autocast(batch.device.type, dtype=torch.bfloat16):
\t\tloss = judge(
\t\t\tmodel(batch).float())"""


def card(name, choice=None):
    return Card(**dataclasses.asdict(built_in(name).card()), choice=choice)


def status(path):
    def at(*places):
        return [Site(str(path), line, line, end) for line, end in places]

    observations = [
        Observation("model", at((6, 16), (7, 15)), "Net"),
        Observation("loader", at((8, None)), "DataLoader"),
        Observation("loader", at((12, None)), "DataLoader"),
        Observation("optimizer", at((13, 43)), "SGD"),
        Observation("forward", at((16, 14)), gives="tensor", floats=[0], tensor_arguments=[0]),
    ]
    return Status("cpu", "3.11", "2.14", script=ScriptFacts(observations))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_patch_changes_only_what_it_must(encoding, newline):
    path = Path("my train.py").resolve()
    path.write_text(BEFORE, encoding, newline=newline)
    names = ("persistent_workers", "amp", "nhwc", "fused_sgd", "cudnn_benchmark")
    edits, editor = advise(status(path), [card("workers", "3"), *map(card, names)])
    assert all(edit.in_patch for edit in edits)
    assert (edits[0].file, edits[0].line) == ("my train.py", 8)
    subprocess.run(["patch", "--binary", "-p1"], input=editor.diff(), check=True)
    assert path.read_bytes() == AFTER.replace("\n", newline).encode(encoding)


def test_what_is_not_mechanical_is_advice_only():
    path = Path("train.py").resolve()
    path.write_text(BEFORE.replace('model = build().to("cpu")', "model = DDP(f())"))
    edits, editor = advise(status(path), [card("nhwc"), Card(name="mine", edit="do this")])
    assert [(edit.line, edit.in_patch) for edit in edits] == [(6, False), (None, False)]
    assert edits[1].code == "do this" and editor.diff() == b""


@pytest.mark.usefixtures("undo_check_patches")
@pytest.mark.parametrize("with_plugin", [False, True])
def test_a_blocking_copy_is_seen_and_pin_memory_removes_it(with_plugin):
    """The meta device stands for a GPU."""
    training = Training(torch.device("cuda"), "script")
    batch = [torch.ones(2, 3)]
    Check(training).saw_loaded(batch)
    if with_plugin:
        built_in("pin_memory").call("batch", batch=batch, training=training)
    assert batch[0].to("meta").is_meta
    assert training.copies_block is not with_plugin


def test_no_patch_changes_the_layout_under_a_fused_optimizer_that_resumes():
    path = Path("train.py").resolve()
    path.write_text(BEFORE + "\nsgd.load_state_dict(saved)\n")
    seen = status(path)
    seen.script.observations[3].fused = True
    [edit], editor = advise(seen, [card("nhwc")])
    assert "only for a new run" in edit.code and not edit.in_patch and editor.diff() == b""


def seen_at(source, kind, call, options=(), framework=None, **facts):
    """The status of a script in which `call` was observed."""
    path = Path("train.py").resolve()
    path.write_text(source := f"import torch\n{source}\n")
    before = source[: source.index(call) + len(call)].split("\n")
    site = Site(str(path), len(before), len(before), len(before[-1]))
    script = ScriptFacts([Observation(kind, [site], **facts)], framework, options=list(options))
    return Status("cpu", "3.11", "2.14", script=script)


def edited(seen, *cards):
    changed = advise(seen, cards)[1].changed_files()
    return b"".join(changed.values()).decode().removeprefix("import torch\n").strip()


AUTOCAST = "with torch.autocast(next(net.parameters()).device.type, dtype=torch.bfloat16):\n    "


@pytest.mark.parametrize(
    ("source", "facts", "expected"),
    [
        ("out = net(**b)", ("mapping", ["a"], 2), 'out = net(**b)\nout["a"] = out["a"].float()'),
        ("a, n = net(**b)", ("sequence", [0], 2), "a, n = net(**b)\na = a.float()"),
        ("out = net(**b)", ("sequence", [1], 2), "out = net(**b)\nout = out[0], out[1].float()"),
        (
            "net(**b).sum().backward()",
            ("tensor", [0], 1),
            "output = net(**b).float()\noutput.sum().backward()",
        ),
        (
            "output = f(net(**b).a, g())",
            ("mapping", ["a"], 1),
            'model_output = net(**b)\nmodel_output["a"] = model_output["a"].float()\n'
            "output = f(model_output.a, g())",
        ),
        ("loss = f(g(), net(**b))", ("mapping", ["a"], 1), None),
        ("loss = ready and f(net(**b))", ("mapping", ["a"], 1), None),
        ("with torch.autocast('cpu', enabled=on):\n    y = net(**b)", ("tensor", [0], 1), None),
        (
            "ctx = torch.autocast('cpu') if on else A\nwith ctx:\n    net(**b)",
            ("tensor", [0], 1),
            None,
        ),
    ],
)
def test_autocast_is_around_the_model_alone_and_its_outputs_return_to_fp32(source, facts, expected):
    facts = dict(zip(("gives", "floats", "length"), facts, strict=True))
    seen = seen_at(source, "forward", "net(**b)", **facts)
    assert edited(seen, card("amp")) == (AUTOCAST + expected if expected else "")
    assert edited(seen, card("amp", "fp16")) == ""


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        ("", [Option("--jobs", "value", "jobs")], "--jobs 4"),
        ("-j 0 --lr 1", [Option("--jobs", "value", "jobs", [], ["-j"])], "--jobs 4 --lr 1"),
        ("--jobs=0 x", [Option("--jobs", "value", "jobs")], "--jobs 4 x"),
        ("", [Option(f"{part}.jobs", "key", "jobs") for part in ("val", "data")], "data.jobs=4"),
        ("--trainer.num_workers=1", [], "--trainer.num_workers=4"),
        ("", [], None),
    ],
)
def test_a_value_from_outside_is_set_there_and_never_overwritten(given, options, expected):
    call = "DataLoader(rows, num_workers=args.jobs)"
    seen = seen_at(call, "loader", call, options, name="DataLoader")
    command = ["python", "train.py", *given.split()]
    ways, by_hand = ways_of(seen, command, card("workers", "4"))
    assert all(way.kind == "options" for way in ways) and "args.jobs" in by_hand[0].code
    assert (" ".join(Plan(seen, command, ways[:1]).command[2:]) if ways else None) == expected
    assert "persistent_workers=args.jobs > 0" in edited(seen, card("persistent_workers"))


def test_a_constant_is_changed_where_it_is_defined_unless_it_has_another_use():
    call = "DataLoader(rows, num_workers=JOBS)"
    for more, expected in (("", f"JOBS = 4\n{call}"), ("\nprint(JOBS)", "")):
        seen = seen_at(f"JOBS = 0\n{call}{more}", "loader", call, name="DataLoader")
        assert edited(seen, card("workers", "4")) == expected


@pytest.mark.parametrize(
    ("choice", "options", "expected"),
    [
        (None, [Option("--use-amp", "switch", "use_amp")], "--use-amp"),
        (
            "fp16",
            [Option("--amp", "switch", "amp"), Option("--amp-dtype", "value", "amp_dtype")],
            "--amp --amp-dtype float16",
        ),
        (None, [Option("--precision", "value", "precision", ["32", "bf16"])], "--precision bf16"),
        (None, [Option("trainer.", "open", "Trainer")], "+trainer.precision=bf16-mixed"),
    ],
)
def test_a_projects_own_switch_comes_first(choice, options, expected):
    seen = seen_at("trainer.fit(net)", "forward", "fit(net)", options, "lightning", is_direct=False)
    [way], _ = ways_of(seen, ["python", "train.py"], card("amp", choice))
    assert " ".join(Plan(seen, ["python", "train.py"], [way]).command[2:]) == expected


def test_a_flag_for_debugging_is_left_out_and_not_killed():
    source = "if args.debug:\n    torch.autograd.set_detect_anomaly(True)\nnet = Net()"
    seen = seen_at(source, "model", "Net()", [Option("--debug", "switch", "debug")])
    [advice], editor = advise(seen, [card("anomaly_off")], ["python", "train.py", "--debug"])
    assert (advice.code, editor.diff()) == ("leave out --debug", b"")


@pytest.mark.parametrize(("inner", "call"), [("body", "net.body.to("), ("", "Module.to(net, ")])
def test_a_models_own_method_is_passed_by(inner, call):
    seen = seen_at("net = Task()", "model", "Task()", own_methods=["to"], inner=inner)
    assert f"{call}memory_format=" in edited(seen, card("nhwc"))


def test_a_line_that_validation_shares_casts_only_the_kind_that_was_seen():
    source = "def run(b):\n    out = net(**b)\n    return out"
    seen = seen_at(source, "forward", "net(**b)", gives="sequence", floats=[0, 1], length=2)
    assert "    if isinstance(out, (tuple, list)):\n        out = out[0]" in edited(
        seen, card("amp")
    )


def test_an_edit_inside_a_call_that_is_moved_leaves_valid_code():
    call = "net(x.to(device))"
    seen = seen_at(
        f"loss = {call}.loss", "forward", call, gives="mapping", floats=["loss"], length=1
    )
    seen.script.observations.append(
        Observation("copy", [Site(str(Path("train.py").resolve()), 2, 2, 23)], "to")
    )
    assert edited(seen, card("amp"), card("pin_memory")).endswith("\nloss = output.loss")
