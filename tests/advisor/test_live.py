import gzip
import json
import sys
from pathlib import Path

import pytest
from helpers import SMALL, perfadvisor, result_of
from traces import Trace, advise

PHASES = ["data", "zero_grad", "forward", "backward", "optimizer", "other"]
SCRIPT = """import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 400
    def __getitem__(self, index): return time.sleep(0.05) or torch.ones(8)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(8, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
for inputs in torch.utils.data.DataLoader(Slow(), batch_size=4):
    optimizer.zero_grad()
    loss = model(inputs.to(device)).sum()
    loss.backward()
    optimizer.step()
    total = loss.item()
    scratch = torch.ones(2**25)
    open("written", "w").close()
"""


@pytest.mark.slow
def test_a_script_is_profiled_without_a_trace_of_it_left():
    Path("train.py").write_text(SCRIPT)
    result, done = result_of("advise", "--allow-unprotected", "--", sys.executable, "train.py")
    findings = {finding["id"]: finding for finding in result["findings"]}
    assert findings["input_bound"]["optimizations"] == ["workers"]
    assert findings["input_bound"]["command"].endswith(
        f"--opt workers -- {sys.executable} train.py"
    )
    [read] = [
        f
        for f in result["findings"] + result["gpu_findings"] + result["minor_findings"]
        if f["id"] == "host_sync"
    ]
    assert "train.py:13 (item)" in read["evidence"] and read["where"]["line"] == 13
    assert findings["input_bound"]["where"]["line"] == 4
    assert not {"unfused_optimizer", "gradient_memsets"} & set(findings)
    assert "Input-bound" in done.stdout and not Path("written").exists()


def test_page_faults_are_found_with_the_fix_unless_it_is_in_place():
    facts = {"page_faults": 9000, "page_fault_ms": 4}
    trace = Trace()
    for number in range(4):
        trace.during(f"iteration {number}", lambda: trace.host("aten::mm", 10_000, "cpu_op"))
    [finding] = advise(trace.save(perfadvisor=facts)).findings
    assert (finding.id, finding.saving_ms) == ("page_faults", 4)
    assert "env -u MALLOC_TRIM_THRESHOLD_" in finding.command
    assert not advise(trace.save(perfadvisor=facts | {"allocator_is_tuned": True})).findings


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_run_writes_each_ranks_trace_with_our_phases(images, device):
    flags = [*SMALL, "--device", device, "--data", images, "--gpus", 2, "--steps", 4]
    perfadvisor("run", *flags, "--opt", "set_to_none", "--trace", "t.json.gz")
    events = json.loads(gzip.decompress(Path("t.json.gz").read_bytes()))["traceEvents"]
    assert {"PROFILE", "forward", "optimizer.step"} <= {event.get("name") for event in events}
    result = advise("t.json.gz", "t.rank1.json.gz")
    assert (result.steps, list(result.phases_ms)) == (4, PHASES)
    assert [rank.rank for rank in result.ranks] == [0, 1]
    assert (result.gpu is None) == (device == "cpu")
    assert sum(result.phases_ms.values()) == pytest.approx(result.step_ms)
    assert result.ranks[0].top_operators and max(rank.waiting_ms for rank in result.ranks) > 0
