"""A command in a process of its own, for the Python API: `-m calling FAILURE_FILE WORD...`."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import typer

from perfadvisor.cli import run_command
from perfadvisor.errors import BadInput, Failure
from perfadvisor.masking import masked
from perfadvisor.process.scratch import Scratch
from perfadvisor.results.base import Result
from perfadvisor.results.store import read_result
from perfadvisor.worker.process import die_with_parent

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it


def call(words: list[str], script: list[str], json_file: str | Path | None) -> Result:
    with Scratch() as scratch:
        result, failure = Path(json_file or scratch.folder / "json"), scratch.folder / "failure"
        failure.write_bytes(b"it ended early")
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, failure, *words, f"--json={result}", *script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        ) as child:
            try:
                for line in child.stderr or ():
                    sys.stderr.write(line)  # a notebook shows only what passes through here
            except BaseException:
                child.terminate()
                raise
        if child.returncode:
            kind = BadInput if child.returncode == BadInput.exit_code else Failure
            raise kind(failure.read_bytes().decode())
        return read_result(result)


if __name__ == "__main__":
    failure_file = Path(sys.argv.pop(1))
    try:
        run_command(standalone=False)
    except (Failure, _UsageError) as error:
        text = str(error) if isinstance(error, Failure) else error.format_message()
        failure_file.write_bytes(masked(text).encode(errors="replace"))
        sys.exit(error.exit_code)
