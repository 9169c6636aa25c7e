"""A notebook gets an edited copy, and is never changed itself."""

import json
from pathlib import Path

import pytest
from edit_helpers import plugin_info, site, status_of

from perfadvisor.protocol import Observation
from perfadvisor.script.editing.methods import EditPlan, methods_for
from perfadvisor.script.editing.writing import with_notebook_copy, write_edits

SOURCES = [
    "!pip install torch\nfrom torch import nn\nimport data",
    "%%time\n# größe\nnet = Net()",
    "  %time sgd = SGD(net.parameters())\n  !ls",
    "# the step\nnet(x).sum().backward()",
    "print('done')\n",
]
ORIGINAL = Path("work/train.ipynb")


def write_notebook():
    shown = {"outputs": [{"output_type": "stream"}], "execution_count": 1, "metadata": {"a": 1}}
    cells = [{"cell_type": "markdown", "source": ["# Title"]}]
    for number, source in enumerate(SOURCES):
        cells += [
            {"cell_type": "code", "id": str(number), "source": source.splitlines(True), **shown}
        ]
    ORIGINAL.parent.mkdir(exist_ok=True)
    ORIGINAL.write_text(json.dumps({"cells": cells, "metadata": {"kernel": "k"}, "nbformat": 4}))
    Path("work/data.py").write_text("loader = DataLoader(rows)\n")
    return cells


def written(patch_file, *plugins):
    seen = status_of(
        Observation("model", [site("Net()", "net", file=ORIGINAL)]),
        Observation("optimizer", [site("SGD(net.parameters())", file=ORIGINAL)], "SGD"),
        Observation("forward", [site("net(x)", file=ORIGINAL)], tensor_arguments=[0]),
        Observation("loader", [site("DataLoader(rows)", file="work/data.py")]),
    )
    command, warnings = ["python", f"./{ORIGINAL}"], []
    plan = EditPlan(seen, command, [methods_for(seen, command, each)[0][0] for each in plugins])
    patch = write_edits(plan, Path(patch_file), warnings)
    assert with_notebook_copy(command, patch) == ["python", patch.notebook]
    return patch, " ".join(warnings)


def test_the_copy_differs_only_in_the_edited_lines_and_their_cells_outputs():
    cells, before = write_notebook(), ORIGINAL.read_bytes()
    patch, warnings = written(
        "p.patch", plugin_info("nhwc"), plugin_info("fused_sgd"), plugin_info("amp")
    )
    assert (patch.notebook, patch.diff, warnings) == ("work/train.optimized.ipynb", None, "")
    copy = json.loads(Path(patch.notebook).read_text())
    assert ["".join(cell["source"]) for cell in copy["cells"][1:5]] == [
        "!pip install torch\nimport torch\nfrom torch import nn\nimport data",
        "%%time\n# größe\nnet = Net()\nnet.to(memory_format=torch.channels_last)",
        "  %time sgd = SGD(net.parameters(), fused=True)\n  !ls",
        "# the step\nwith torch.autocast(x.device.type, dtype=torch.bfloat16):\n"
        "    output = net(x)\noutput.sum().backward()",
    ]
    edited = copy["cells"][2]
    assert (edited["id"], edited["metadata"], edited["outputs"]) == ("1", {"a": 1}, [])
    assert copy["cells"][::5] == cells[::5] and copy["metadata"]["kernel"] == "k"
    assert ORIGINAL.read_bytes() == before


@pytest.mark.parametrize("name", ["work/mine.ipynb", str(ORIGINAL)])
def test_only_an_earlier_copy_is_overwritten(name):
    write_notebook()
    Path("work/mine.ipynb").write_text("{}")
    before = Path(name).read_bytes()
    for _ in range(2):
        patch, warnings = written(name, plugin_info("nhwc"))
        assert patch.notebook == name.replace(".ipynb", "-2.ipynb")
        assert f"{name} is not an earlier copy" in warnings and Path(name).read_bytes() == before


@pytest.mark.parametrize(("given", "diff"), [("p.diff", "p.diff"), ("new.ipynb", "new.patch")])
def test_the_files_that_a_notebook_imports_get_a_patch(given, diff):
    write_notebook()
    patch, warnings = written(given, plugin_info("nhwc"), plugin_info("workers", "2"))
    assert patch.diff == diff and "ipynb" not in Path(diff).read_text()
    assert "+loader = DataLoader(rows, num_workers=2)" in Path(diff).read_text()
    assert ("is in another folder" in warnings) == (given == "new.ipynb")
