"""A framework's own options go into the call that was observed, or onto the command line."""

import pytest
from edit_helpers import arguments, edited, plugin_info, site, status_of, write

from perfadvisor.protocol import Framework, Observation, Option
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.editing.methods import advise

OPTIONS = {
    "amp": {"bf16": "True"},
    "amp=fp16": {"fp16": "True"},
    "compile": {"torch_compile": "True"},
    "tf32": {"tf32": "True"},
    "workers": {"dataloader_num_workers": "{choice}"},
}
COMPANIONS = {
    "bf16": {"use_cpu": "not torch.cuda.is_available()"},
    "torch_compile": {"tf32": "False"},
}
CALLBACK = 'def fuse(trainer):\n\ttorch.fuse(trainer)\n\n\n{owner}.add_callback("start", fuse)'


def configured(source, call, command_options=(), is_direct=True, options=OPTIONS):
    write(source)
    seen = Observation("options", [site(call)], "SFTConfig", is_direct=is_direct)
    classes = ["SFTConfig", "TrainingArguments"]
    framework = Framework("transformers", "Transformers", seen, classes, options, COMPANIONS)
    framework.statements = {"fused_adam": CALLBACK}
    return status_of(frameworks=[framework], options=list(command_options))


@pytest.mark.parametrize(
    ("given", "names", "expected"),
    [
        ("", ["amp"], "bf16=True, use_cpu=not torch.cuda.is_available()"),
        ("use_cpu=True", ["amp"], "use_cpu=True, bf16=True"),
        ("use_cpu=args.cpu, bf16=False", ["amp"], "use_cpu=args.cpu, bf16=True"),
        ("", ["amp=fp16", "workers=2"], "fp16=True, dataloader_num_workers=2"),
        ("", ["compile"], "torch_compile=True, tf32=False"),
        ("", ["compile", "tf32"], "torch_compile=True, tf32=True"),
        ("bf16=args.half", ["amp"], None),
    ],
)
def test_options_go_into_the_observed_call_and_keep_the_users_choices(given, names, expected):
    seen = configured(f"other = SFTConfig()\nown = SFTConfig({given})", f"SFTConfig({given})")
    code = edited(seen, *(plugin_info(*name.split("=")) for name in names))
    assert code == (f"other = SFTConfig()\nown = SFTConfig({expected})" if expected else "")


def test_fp16_never_gets_the_option_for_bf16():
    seen = configured("SFTConfig()", "SFTConfig()", options={"amp": {"bf16": "True"}})
    assert edited(seen, plugin_info("amp", "fp16")) == ""


def test_a_third_partys_option_goes_into_its_frameworks_call():
    mine = PluginInfo(name="mine", framework_options={"transformers": "TrainingArguments(x=1)"})
    assert edited(configured("SFTConfig()", "SFTConfig()"), mine) == "SFTConfig(x=1)"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "--bf16 true --use_cpu true"),
        ("--use_cpu --lr 1", "--use_cpu --lr 1 --bf16 true"),
        ("--use_cpu False --bf16 False", "--use_cpu False --bf16 true"),
    ],
)
def test_options_of_a_call_that_a_parser_makes_go_onto_the_command_line(given, expected):
    options = [Option(f"--{name}", "value", name) for name in ("bf16", "use_cpu")]
    seen = configured("parser.parse()", "parser.parse()", options, is_direct=False)
    assert (
        arguments(seen, given, plugin_info("amp")) == expected
        and edited(seen, plugin_info("amp")) == ""
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [([], "+trainer.fp16=true"), ([Option("trainer.fp16", "key", "fp16")], "trainer.fp16=true")],
)
def test_a_config_gets_a_new_key_only_if_it_lacks_it(keys, expected):
    options = [Option("+trainer.", "open", "TrainingArguments"), *keys]
    seen = configured("instantiate(c)", "instantiate(c)", options, is_direct=False)
    assert arguments(seen, "", plugin_info("amp", "fp16")) == expected


def test_an_option_that_nothing_can_set_is_named():
    seen = configured("parser.parse()", "parser.parse()", is_direct=False)
    [advice], _ = advise(seen, [plugin_info("amp")])
    assert (advice.code, advice.in_patch) == ("SFTConfig(..., bf16=True)", False)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "net = YOLO()\n\n# Train\nnet.train()",
            "net = YOLO()\n\n\ndef fuse(trainer):\n    torch.fuse(trainer)\n\n\n"
            'net.add_callback("start", fuse)\n\n# Train\nnet.train()',
        ),
        (
            "def main(fuse):\n  net = YOLO()\n  net.train()",
            "def main(fuse):\n  net = YOLO()\n\n  def fuse_2(trainer):\n    torch.fuse(trainer)\n\n"
            '  net.add_callback("start", fuse_2)\n  net.train()',
        ),
        ("YOLO().train()", ""),
    ],
)
def test_a_callback_is_defined_before_the_call_under_a_free_name(source, expected):
    assert edited(configured(source, ".train()"), plugin_info("fused_adam")) == expected
