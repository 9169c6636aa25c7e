import ast
import pkgutil
import re
from collections import Counter

import pytest
from helpers import BUILT_IN, ROOT, python

import perfadvisor
from perfadvisor import toolkit

#: A part may import only from those after it.
LAYERS = [
    *(
        "__main__",
        "testing",
        "__init__",
        "api",
        "cli",
        "commands",
        "kit",
        "report",
        "optimize",
        "advisor",
    ),
    *("verify", "script", "trainer", "workload", "measure", "registry", "process", "results"),
    "toolkit",
    *(
        "worker",
        "integration",
        "patching",
        "protocol",
        "files",
        "masking",
        "errors",
        "hooks",
        "findings",
    ),
]
#: The modules that run in a worker, and so may import torch.
WITH_TORCH = (
    *("worker", "toolkit", "kit.sample_script"),
    *(f"workload.{name}" for name in ("data", "models", "peers", "rank", "trainer")),
    *(
        f"trainer.{name}"
        for name in ("checkpoints", "logs", "loop", "rank", "resuming", "state", "validation")
    ),
)
COMPAT = ROOT / "perfadvisor/worker/torch_compat.py"
SOURCE = [
    p
    for top in ("perfadvisor", "integrations", "plugins", "rules")
    for p in (ROOT / top).rglob("*.py")
]


def imports(path, at_top_only=False):
    tree = ast.parse(path.read_text())
    for node in tree.body if at_top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_imports_go_one_way():
    for path in (ROOT / "perfadvisor").rglob("*.py"):
        own = path.relative_to(ROOT / "perfadvisor").parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("perfadvisor.")}
        assert used - {"__version__"} <= {*LAYERS[LAYERS.index(own) :]}, path


def test_no_folder_of_the_package_is_crowded():
    for folder in {path.parent for path in SOURCE if path.parent.name != "rules"}:
        assert len([path for path in folder.iterdir() if path.is_file()]) <= 20, folder


def private_names(path):
    """Those that the file takes from elsewhere: in an import, an attribute or a string."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    words = [
        each.attr for each in attributes if ast.unparse(each.value) not in ("self", "super()", "os")
    ]
    words += [name for name in imports(path) if name.startswith("torch")]
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    words += [text for text in texts if re.fullmatch(r"_\w+|torch\.[\w.]+", text)]
    names = {name for word in words for name in word.split(".") if re.match("_[A-Za-z]", name)}
    return names - {each.attr for each in attributes if ast.unparse(each.value) == "self"}


def test_every_private_name_of_torchs_is_in_one_module():
    # Of Python, numpy, safetensors and transformers, and words that are ours or that a trace has.
    not_torchs = {
        "_getframe",
        "_oom_retries",
        "_current_frames",
        "_actions",
        "_target_",
        "_initializing",
        "_do_train",
        "_every_n_train_steps",
        "_exit",
        "_codecs",
        "_reconstruct",
        "_frombuffer",
        "_flatten",
        "_attn_implementation",
        "_supports_sdpa",
        "_flatten_as_ptr",
    }
    not_torchs |= {
        "_perfadvisor_plugin_",
        "_percent",
        "_import",
        "_GLOBAL__N",
        "_sample",
        "_runtime",
        "_SingleProcessDataLoader",
    }
    found = {path.name: private_names(path) - not_torchs for path in SOURCE if path != COMPAT}
    assert {name: names for name, names in found.items() if names} == {}
    assert {"_dynamo", "_num_yielded", "_BatchNorm", "_utils"} <= private_names(COMPAT)


def test_the_coordinator_imports_no_torch_and_help_nothing_heavy():
    found = pkgutil.walk_packages(perfadvisor.__path__, "perfadvisor.")
    skipped = tuple(f"perfadvisor.{name}" for name in (*WITH_TORCH, "__main__"))
    names = [each.name for each in found if not each.name.startswith(skipped)]
    names += [f"perfadvisor_rules.{path.stem}" for path in (ROOT / "rules").glob("[a-z]*.py")]
    assert len(names) > 100
    code = f"""if True:
        import importlib, sys, perfadvisor.cli
        assert not {{"torch", "numpy", "pydantic", "scipy"}} & set(sys.modules)
        for name in {names}:
            importlib.import_module(name)
            assert not {{"torch", "perfadvisor_plugins"}} & set(sys.modules), name
    """
    python("-P", "-c", code, cold=True)


@pytest.mark.parametrize(
    "folder", ["integrations", "plugins", "rules", "examples/perfadvisor-flush-denormal"]
)
def test_plugins_import_only_the_public_api_and_their_own_folder(folder):
    public = {f"perfadvisor.{name}" for name in (*perfadvisor.__all__, "toolkit")}
    public |= {f"perfadvisor.toolkit.{name}" for name in toolkit.__all__}
    modules = ("perfadvisor.toolkit.datasets.", "perfadvisor.toolkit.deferred.")
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        assert "from .." not in path.read_text(), path
        ours = {name for name in imports(path) if name.startswith("perfadvisor")}
        assert {name for name in ours - public if not name.startswith(modules)} == set(), path


def test_no_two_classes_have_the_same_name():
    trees = (ast.parse(path.read_text()) for path in SOURCE)
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    twice = {name for name, count in names.items() if count > 1 and name[0] != "_"}
    assert twice == {"LadderResult", "AdviseResult"}  # the API's subclasses, which can be displayed


def test_what_runs_in_a_scripts_environment_imports_with_only_pluggy_and_torch():
    found = pkgutil.walk_packages([str(ROOT / "perfadvisor/worker")], "perfadvisor.worker.")
    names = [each.name for each in found]
    names += BUILT_IN.values()
    assert "perfadvisor.worker.probe.attach" in names
    code = f"""if True:
        import importlib, sys, sysconfig, torch, pluggy
        sysconfig.get_config_vars()

        class NothingElse:
            def find_spec(self, name, *_):
                top = name.partition(".")[0]
                if top not in known:
                    raise ModuleNotFoundError(name, name=name)

        known = {{*sys.stdlib_module_names, *sys.modules, "perfadvisor", "perfadvisor_plugins"}}
        known -= {{"numpy"}}
        sys.modules["numpy"] = None
        sys.meta_path.insert(0, NothingElse())
        for name in {names}:
            importlib.import_module(name)
    """
    python("-P", "-c", code, cold=True)


def test_only_an_integration_names_its_framework():
    names = re.compile(
        r"transformers|hugging ?face|TrainingArguments|\baccelerate\b|lightning|hydra|omegaconf"
        r"|ultralytics|\byolo|\bHF_|\btrl\b|\bpeft\b|\btyro\b",
        re.IGNORECASE,
    )
    # Liger keeps its loss in a module of that name.
    texts = {p: p.read_text().replace("liger_kernel.transformers", "") for p in SOURCE}
    naming = {path for path, text in texts.items() if names.search(text)}
    assert {path.parent for path in naming} == {ROOT / "integrations"}
