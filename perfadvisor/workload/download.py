"""Downloads a data set with torchvision, in a subprocess: the coordinator imports no torch."""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.files import PARTIAL_PREFIX
from perfadvisor.worker.process import die_with_parent
from perfadvisor.workload.published import Published

_TIMEOUT_SECONDS = 20
_COMMAND = [sys.executable, "-P", "-m", __name__]


def download(dataset: Published, root: Path) -> Path:
    folder = root / dataset.folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=root) as partial:
        command = [*_COMMAND, dataset.name.upper(), partial]
        process = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_parent
        )
        if process.returncode:
            reason = " ".join(process.stdout.split())
            raise Failure(
                f"could not download {dataset.title} to {folder} ({reason}). "
                "To go on offline, use --data synthetic, or give --data a torchvision folder."
            )
        # The training files are moved last, because their presence marks the download as complete.
        for file in sorted(Path(partial, dataset.folder).iterdir(), key=dataset.is_for_training):
            file.replace(folder / file.name)
    return folder


def main(name: str, root: str) -> None:
    from torchvision import datasets

    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        getattr(datasets, name)(root, download=True)
    except (Exception, KeyboardInterrupt) as error:
        print(getattr(error, "reason", error))
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
