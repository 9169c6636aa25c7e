"""Runs a command in a sandbox: python __main__.py PLAN.json COMMAND..."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    running = importlib.import_module("sandbox.running")
    sys.path.pop()
    try:
        running.main(Path(sys.argv[1]), sys.argv[2:])
    except OSError as error:
        sys.exit(f"cannot protect your files: {error.strerror} {error.filename or ''}")
