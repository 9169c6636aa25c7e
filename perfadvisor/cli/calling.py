"""Runs a command in a subprocess, for the Python API.

The subprocess is `python -m perfadvisor.cli.calling FAILURE_FILE ARG...`. If the command fails, it
writes the error message to FAILURE_FILE.
"""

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
    """Run a perfadvisor command and return its result, or raise its error in this process."""
    with Scratch() as scratch:
        result_file = Path(json_file or scratch.folder / "json")
        error_file = scratch.folder / "failure"
        arguments = [*words, f"--json={result_file}", *script]
        error_file.write_bytes(b"the command ended before it had a result")
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, error_file, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        ) as child:
            try:
                for line in child.stderr or ():
                    sys.stderr.write(line)  # Notebooks show only what goes through sys.stderr.
            except BaseException:
                child.terminate()
                raise
        if child.returncode:
            error_type = BadInput if child.returncode == BadInput.exit_code else Failure
            raise error_type(error_file.read_bytes().decode())
        return read_result(result_file)


if __name__ == "__main__":
    failure_file = Path(sys.argv.pop(1))
    try:
        run_command(standalone=False)
    except (Failure, _UsageError) as error:
        text = str(error) if isinstance(error, Failure) else error.format_message()
        failure_file.write_bytes(masked(text).encode(errors="replace"))
        sys.exit(error.exit_code)
