import subprocess
from pathlib import Path

import pytest
import torch
from edit_helpers import arguments, edited, plugin_info, seen_at, site, status_of, write
from helpers import built_in, python

from perfadvisor import Edit, Training
from perfadvisor.protocol import Observation, Option, Site
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.editing.methods import EditPlan, advise, methods_for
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
import torch
from torch import nn, optim
from torch.backends import cudnn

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


def status(path):
    def at(*places):
        return [Site(str(path), line, line, end, ["model"]) for line, end in places]

    observations = [
        Observation("model", at((6, 16), (7, 15)), "Net"),
        Observation("loader", at((8, None)), "DataLoader"),
        Observation("loader", at((12, None)), "DataLoader"),
        Observation("optimizer", at((13, 43)), "SGD"),
        Observation("forward", at((16, 14)), gives="tensor", floats=[0], tensor_arguments=[0]),
    ]
    return status_of(*observations)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_patch_changes_only_what_it_must(encoding, newline):
    path = Path("my train.py").resolve()
    path.write_text(BEFORE, encoding, newline=newline)
    names = ("persistent_workers", "amp", "nhwc", "fused_sgd", "cudnn_benchmark")
    edits, editor = advise(status(path), [plugin_info("workers", "3"), *map(plugin_info, names)])
    assert all(edit.in_patch for edit in edits)
    assert (edits[0].file, edits[0].line) == ("my train.py", 8)
    subprocess.run(["patch", "--binary", "-p1"], input=editor.diff(), check=True)
    assert path.read_bytes() == AFTER.replace("\n", newline).encode(encoding)


def test_what_is_not_mechanical_is_advice_only():
    path = Path("train.py").resolve()
    path.write_text(BEFORE.replace('model = build().to("cpu")', "model = DDP(f())"))
    edits, editor = advise(
        status(path), [plugin_info("nhwc"), PluginInfo(name="mine", edit="do this")]
    )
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
    [edit], editor = advise(seen, [plugin_info("nhwc")])
    assert "only for a new run" in edit.code and not edit.in_patch and editor.diff() == b""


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
    assert edited(seen, plugin_info("amp")) == (AUTOCAST + expected if expected else "")
    assert edited(seen, plugin_info("amp", "fp16")) == ""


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
    methods, by_hand = methods_for(seen, command, plugin_info("workers", "4"))
    assert all(method.kind == "options" for method in methods) and "args.jobs" in by_hand[0].code
    assert (
        " ".join(EditPlan(seen, command, methods[:1]).command[2:]) if methods else None
    ) == expected
    assert "persistent_workers=args.jobs > 0" in edited(seen, plugin_info("persistent_workers"))


def test_a_constant_is_changed_where_it_is_defined_unless_it_has_another_use():
    call = "DataLoader(rows, num_workers=JOBS)"
    for more, expected in (("", f"JOBS = 4\n{call}"), ("\nprint(JOBS)", "")):
        seen = seen_at(f"JOBS = 0\n{call}{more}", "loader", call, name="DataLoader")
        assert edited(seen, plugin_info("workers", "4")) == expected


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
    ],
)
def test_a_projects_own_switch_comes_first(choice, options, expected):
    seen = seen_at("trainer.fit(net)", "forward", "fit(net)", options, is_direct=False)
    assert arguments(seen, "", plugin_info("amp", choice)) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [("", "--opt-kwargs fused=True"), ("--opt-kwargs eps=0.1", "--opt-kwargs eps=0.1")],
)
def test_a_users_own_list_of_keywords_is_never_replaced(given, expected):
    options = [Option("--opt-kwargs", "value", "opt_kwargs")]
    seen = seen_at("create(net)", "optimizer", "create(net)", options, is_direct=False)
    assert arguments(seen, given, plugin_info("fused_adam")) == expected


def test_a_flag_for_debugging_is_left_out_and_not_killed():
    source = "if args.debug:\n    torch.autograd.set_detect_anomaly(True)\nnet = Net()"
    seen = seen_at(source, "model", "Net()", [Option("--debug", "switch", "debug")])
    [advice], editor = advise(seen, [plugin_info("anomaly_off")], ["python", "train.py", "--debug"])
    assert (advice.code, editor.diff()) == ("leave out --debug", b"")


@pytest.mark.parametrize(("inner", "call"), [("body", "net.body.to("), ("", "Module.to(net, ")])
def test_a_models_own_method_is_passed_by(inner, call):
    seen = seen_at(
        "net = Task()", "model", "Task()", holders=["net"], own_methods=["to"], inner=inner
    )
    assert f"{call}memory_format=" in edited(seen, plugin_info("nhwc"))


def test_a_line_that_validation_shares_casts_only_the_kind_that_was_seen():
    source = "def run(b):\n    out = net(**b)\n    return out"
    seen = seen_at(source, "forward", "net(**b)", gives="sequence", floats=[0, 1], length=2)
    assert "    if isinstance(out, (tuple, list)):\n        out = out[0]" in edited(
        seen, plugin_info("amp")
    )


def test_an_edit_inside_a_call_that_is_moved_moves_with_it():
    call = "net(x.to(device))"
    seen = seen_at(
        f"loss = {call}.loss", "forward", call, gives="mapping", floats=["loss"], length=1
    )
    seen.script.observations.append(
        Observation("copy", [Site(str(Path("train.py").resolve()), 2, 2, 23)], "to")
    )
    code = edited(seen, plugin_info("amp"), plugin_info("pin_memory"))
    assert "output = net(x.to(device, non_blocking=True))" in code
    assert code.endswith("\nloss = output.loss")


LOADER = "DataLoader(rows, num_workers=jobs)"


@pytest.mark.parametrize(
    ("source", "calls", "change"),
    [
        ("def report():\n jobs = 0\ndef f(jobs):\n @\nf(0)", ["f(0)"], ("f(0)", "f(4)")),
        ("def f(a, jobs):\n @\nf(1, 0)\nf(2, jobs=0)", ["f(2, jobs=0)"], ("s=0", "s=4")),
        ("def f(jobs=0):\n @\nf()", ["f()"], ("jobs=0", "jobs=4")),
        ("def f(a, jobs=0):\n @\nf(1)\nf(2)", ["f(2)"], ("f(2)", "f(2, jobs=4)")),
        ("N = 0\ndef f(jobs=N):\n @\nf()", ["f()"], ("N = 0", "N = 4")),
        ("jobs = 1\ndef f():\n jobs: int = 0\n @\nf()", ["f()"], ("= 0", "= 4")),
        ("N = 0\ndef f(jobs):\n @\ndef g(n):\n f(n)\ng(N)", ["f(n)", "g(N)"], ("= 0", "= 4")),
        ("class A:\n def __init__(self, a, jobs):\n  @\nA(1, 0)", ["A(1, 0)"], ("0)", "4)")),
        ("class A:\n def f(self, jobs):\n  @\nA().f(0)", ["A().f(0)"], ("f(0)", "f(4)")),
        ("def f(jobs):\n print(jobs)\n @\nf(0)", ["f(0)"], None),
        ("N = 0\ndef f(jobs):\n @\nseed(N)\nf(N)", ["f(N)"], None),
        ("jobs = 0\ndef g():\n global jobs\n jobs = 2\n@", [], None),
        ("def f(a, jobs=0):\n @\nf(*given)", ["f(*given)"], None),
        ("def f(jobs=0):\n @\nlaunch(f)", ["launch(f)"], None),
    ],
)
def test_a_value_is_followed_by_scope_to_where_it_is_set(source, calls, change):
    write(source := source.replace("@", LOADER))
    seen = status_of(Observation("loader", list(map(site, [LOADER, *calls])), "DataLoader"))
    assert edited(seen, plugin_info("workers", "4")) == (source.replace(*change) if change else "")


def test_a_value_that_is_passed_on_from_an_option_is_set_by_that_option():
    write(f"def f(jobs):\n    {LOADER}\nf(args.readers)")
    loader = Observation("loader", [site(LOADER), site("f(args.readers)")], "DataLoader")
    seen = status_of(loader, options=[Option("--readers", "value", "readers")])
    assert arguments(seen, "", plugin_info("workers", "4")) == "--readers 4"


def test_a_constant_that_another_file_imports_is_left_alone():
    Path("data.py").write_text(f"jobs = 0\ndef load():\n    return {LOADER}\n")
    for use, is_changed in (("", True), ("print(data.jobs)", False)):
        write(f"import data\ndata.load()\n{use}")
        stack = [site(LOADER, file="data.py"), site("data.load()")]
        code = edited(status_of(Observation("loader", stack)), plugin_info("workers", "4"))
        assert code.startswith("jobs = 4") == is_changed


@pytest.mark.parametrize(
    ("source", "call", "facts", "expected"),
    [
        ("@", "kind(ps)", {}, "kind(ps, num_workers=4)"),
        ("@", "Loader(x for x in y)", {}, "Loader((x for x in y), num_workers=4)"),
        ("é = 'é'; @", "Loader(ä)", {}, "é = 'é'; Loader(ä, num_workers=4)"),
        ("@", "Loader(a,\n       b)", {}, "Loader(a,\n       b,\n       num_workers=4)"),
        ("@", "Loader(\n    a, b\n)", {}, "Loader(\n    a, b, num_workers=4\n)"),
        ("@", "L(\n  a,\n  b  # b\n)", {}, "L(\n  a,\n  b,  # b\n  num_workers=4\n)"),
        ("o = dict(a=1)\n@", "L(**o)", {}, "o = dict(a=1)\nL(**o, num_workers=4)"),
        ("o = {'num_workers': 0}\n@", "L(**o)", {}, "o = {'num_workers': 4}\nL(**o)"),
        ("f = partial(L, num_workers=0)\n@", "f(a)", {}, "f = partial(L, num_workers=4)\nf(a)"),
        ("f = partial(L, num_workers=args.n)\n@", "f(a)", {}, ""),
        ("@", "DataLoader(rows)", {"is_direct": False}, ""),
        ("@", "DataLoader(rows)", {"accepts": ["dataset"]}, ""),
    ],
)
def test_a_keyword_goes_only_into_a_call_that_takes_it(source, call, facts, expected):
    seen = seen_at(source.replace("@", call), "loader", call, name="DataLoader", **facts)
    assert edited(seen, plugin_info("workers", "4")) == expected


def test_a_python_that_reports_no_columns_gets_its_edits():
    write("net = Net(width()).to(device)\nsgd = SGD(net.parameters())")
    path = str(Path("train.py").resolve())
    model = Observation("model", [Site(path, 2, holders=["net"])], "Net")
    seen = status_of(model, Observation("optimizer", [Site(path, 3)], "SGD"))
    code = edited(seen, plugin_info("compile"), plugin_info("fused_sgd"))
    assert code.endswith("\nnet.compile()\nsgd = SGD(net.parameters(), fused=True)")


def test_odd_whitespace_and_another_encoding_survive():
    source = "# coding: latin-1\nimport torch\n\f\ntry:\n  é = 1\nexcept A :\n  pass\nSGD(p)\n"
    (path := Path("train.py").resolve()).write_text(source, "latin-1")
    seen = status_of(Observation("optimizer", [Site(str(path), 8, 8, 6)], "SGD"))
    expected = source.replace("(p)", "(p, fused=True)").encode("latin-1")
    assert advise(seen, [plugin_info("fused_sgd")])[1].changed_files() == {str(path): expected}


@pytest.mark.parametrize(
    ("source", "holders", "expected"),
    [
        ("trainer = make()", ["trainer.model", "trainer.state.model"], "trainer.model"),
        ("net, sgd = make()", ["net"], "net"),
        ("nets['a'] = make()", ['nets["a"]'], "nets['a']"),
        ("nets = make()", ['nets["a"]'], 'nets["a"]'),
        ("train = make()", ["trainer.model", "model"], None),
    ],
)
def test_a_model_is_edited_under_a_name_that_was_seen_to_hold_it(source, holders, expected):
    seen = seen_at(source, "model", "make()", holders=holders)
    assert edited(seen, plugin_info("compile")) == (
        f"{source}\n{expected}.compile()" if expected else ""
    )


def test_a_model_without_a_name_where_it_is_made_is_edited_in_the_caller():
    write("def f():\n    parts = [Net()]\n    return parts.pop()\nnet = f()")
    seen = status_of(Observation("model", [site("Net()"), site("= f()", "net")]))
    assert edited(seen, plugin_info("compile")).endswith("pop()\nnet = f()\nnet.compile()")


def test_frozen_models_are_edited_too_and_an_edit_may_name_a_class():
    write("a = A()\nb = B()\nc = C()")
    kinds = {"A": "model", "B": "frozen", "C": "teacher"}
    seen = status_of(*(Observation(k, [site(f"{n}()", n.lower())], n) for n, k in kinds.items()))
    mine = PluginInfo(name="mine", patch=[Edit("model", "{model}.eval()", "B")])
    expected = "a = A()\na.compile()\nb = B()\nb.compile()\nb.eval()\nc = C()"
    assert edited(seen, plugin_info("compile"), mine) == expected


@pytest.mark.parametrize(
    ("before", "name"), [("block = 128", "block_2"), ("def f():\n    block = 1", "block")]
)
def test_inserted_code_overwrites_no_variable(before, name):
    seen = seen_at(f"{before}\nnet = Net()", "model", "Net()", holders=["net"])
    mine = PluginInfo(
        name="mine", patch=[Edit("model", "for block in {model}.block:\n\tblock.block()")]
    )
    assert edited(seen, mine).endswith(f"for {name} in net.block:\n    {name}.block()")


def test_autocast_takes_no_device_from_a_comprehensions_variable():
    facts = {"gives": "tensor", "floats": [0], "tensor_arguments": [0]}
    seen = seen_at("ys = [net(x) for x in xs]", "forward", "net(x)", **facts)
    assert edited(seen, plugin_info("amp")) == AUTOCAST + "ys = [net(x).float() for x in xs]"


def test_a_setting_for_the_whole_process_comes_after_torch_is_imported():
    Path("train.py").write_text("import os\nos.environ['A'] = '1'\nimport torch\n\nnet = Net()\n")
    seen = status_of(Observation("model", [site("Net()")]))
    expected = "import torch\n\ntorch.backends.cudnn.benchmark = True\n\nnet = Net()"
    assert edited(seen, plugin_info("cudnn_benchmark")).endswith(expected)


def test_a_plugins_invalid_code_is_withheld():
    seen = seen_at("net = Net()", "model", "Net()", holders=["net"])
    [advice], editor = advise(seen, [PluginInfo(name="mine", patch=[Edit("model", "{model}.(")])])
    assert (advice.withheld, editor.diff()) == ("its code is not valid Python", b"")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)


def blocks():
    return torch.nn.ModuleList([Block(), Block()])


@pytest.mark.parametrize(
    ("parts", "device", "expected"),
    [
        (
            {"transformer": torch.nn.ModuleDict({"h": blocks()})},
            "cpu",
            'for block in net.transformer.h:\n    block.compile(options={"fallback_random": True})',
        ),
        (
            {"body": torch.nn.Sequential(torch.nn.ReLU(), blocks())},
            "cuda",
            "for block in net.body[1]:\n    block.compile()",
        ),
        (
            {"a": blocks(), "b": blocks()},
            "cuda",
            "for stage in (net.a, net.b):\n    for block in stage:\n        block.compile()",
        ),
        (
            {"a": Block(), "b": Block(), "head": torch.nn.ReLU()},
            "cuda",
            'for block in net.modules():\n    if type(block).__name__ == "Block":\n'
            "        block.compile()",
        ),
    ],
)
def test_blocks_are_compiled_in_a_loop_over_their_container(parts, device, expected):
    training = Training(torch.device(device), "script", models=[torch.nn.ModuleDict(parts)])
    edits = built_in("compile_blocks").call("edits", training=training)
    seen = seen_at("net = Net()", "model", "Net()", holders=["net"])
    assert edited(seen, PluginInfo(name="blocks", patch=edits)) == f"net = Net()\n{expected}"


def test_libcst_is_imported_only_once_a_script_is_edited():
    code = "import sys, perfadvisor.commands.ladder; assert 'libcst' not in sys.modules"
    python("-P", "-c", code, cold=True)


@pytest.mark.parametrize(
    ("before", "is_edited"),
    [
        ("from torch.optim import AdamW as make", True),
        ("make = functools.partial(torch.optim.AdamW, lr=1)", True),
        ("make = OPTIMIZERS[args.optimizer]", False),
        ("make = torch.optim.AdamW\nif args.lion:\n    make = Lion", False),
    ],
)
def test_a_call_that_can_make_other_optimizers_gets_no_keyword_of_one(before, is_edited):
    seen = seen_at(f"{before}\nmake(weights)", "optimizer", "make(weights)", name="AdamW")
    assert ("fused=True" in edited(seen, plugin_info("fused_adam"))) == is_edited
