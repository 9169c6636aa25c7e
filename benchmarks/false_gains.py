"""How often `optimize` claims a gain where there is none.

    false_gains.py [RUNS] [SECONDS]

Each run is a whole command on `steady_script.py` with a plugin that does nothing, and a
budget of SECONDS. The plugin is slow to start, so it gets no trial, and the comparison alone
must refuse it.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
PLUGIN = """\
from perfadvisor import Optimization, hookimpl

@hookimpl
def perfadvisor_describe():
    return Optimization(name="idle", summary="does nothing", slow_start=True)
"""


def main(runs: str = "30", seconds: str = "30") -> None:
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "idle.py").write_text(PLUGIN)
        command = [sys.executable, "-m", "perfadvisor", "optimize", "--budget", seconds]
        command += ["--plugin", "idle.py", "--opt", "idle", "--json", "result.json"]
        command += ["--", sys.executable, str(HERE / "steady_script.py")]
        for number in range(1, int(runs) + 1):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            result = json.loads(Path(folder, "result.json").read_bytes())
            verdicts[
                "a gain" if result["recommended"] else result["verdict"] or "not compared"
            ] += 1
            print(f"after {number}: {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
