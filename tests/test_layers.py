import ast
import pkgutil
import subprocess
import sys

import pytest
from helpers import ROOT

import perfadvisor

#: The modules that run in a worker, and so may import torch.
WITH_TORCH = (
    *("worker", "attach.probe"),
    *(
        f"workload.{name}"
        for name in ("data", "models", "peers", "rank", "sample_script", "trainer")
    ),
    *(
        f"train.{name}"
        for name in ("checkpoints", "logs", "loop", "rank", "resuming", "state", "validation")
    ),
)


def run_python(code):
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_the_coordinator_imports_no_torch_and_help_nothing_heavy():
    found = pkgutil.walk_packages(perfadvisor.__path__, "perfadvisor.")
    skipped = tuple(f"perfadvisor.{name}" for name in (*WITH_TORCH, "__main__"))
    names = [each.name for each in found if not each.name.startswith(skipped)]
    names += [f"perfadvisor_rules.{path.stem}" for path in (ROOT / "rules").glob("[a-z]*.py")]
    assert len(names) > 100
    run_python(f"""if True:
        import importlib, sys, perfadvisor.cli
        assert not {{"torch", "numpy", "pydantic", "scipy"}} & set(sys.modules)
        for name in {names}:
            importlib.import_module(name)
            assert not {{"torch", "perfadvisor_plugins"}} & set(sys.modules), name
    """)


def imports(path, at_top_only=False):
    tree = ast.parse(path.read_text())
    for node in tree.body if at_top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{each.name}" for each in node.names)


@pytest.mark.parametrize("folder", ["plugins", "rules", "examples/perfadvisor-flush-denormal"])
def test_plugins_import_only_the_public_api(folder):
    used = {name for path in (ROOT / folder).glob("*.py") for name in imports(path)}
    ours = {name for name in used if name.startswith("perfadvisor")}
    assert ours and ours <= {f"perfadvisor.{name}" for name in perfadvisor.__all__}


def test_what_runs_in_a_scripts_environment_needs_only_pluggy_and_torch():
    patterns = ["perfadvisor/worker/*.py", "perfadvisor/attach/probe/*.py", "plugins/[a-z]*.py"]
    patterns += [
        f"perfadvisor/{name}.py" for name in ("__init__", "api", "errors", "findings", "hooks")
    ]
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths}
    allowed = {*sys.stdlib_module_names, "pluggy", "torch"}
    for path in paths:
        for name in imports(path, at_top_only=True):
            is_staged = {name, name.rpartition(".")[0]} & {*modules, "perfadvisor"}
            assert is_staged or name.partition(".")[0] in allowed, (path, name)


def test_the_public_api_is_deliberate():
    assert perfadvisor.__all__ == [
        *("AdviseResult", "Edit", "Failure", "Finding", "LadderResult", "Optimization", "Profile"),
        *("Training", "advise", "apply", "hookimpl", "ladder"),
    ]
    assert all(callable(getattr(perfadvisor, name)) for name in perfadvisor.__all__)
