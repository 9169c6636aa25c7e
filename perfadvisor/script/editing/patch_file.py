"""Applies a unified diff to copies of the user's files."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from perfadvisor.errors import BadInput

MAX_PATCH_BYTES = 10 * 2**20
_HEADING = re.compile(rb"^--- ([^\t\r\n]+).*\n\+\+\+ ([^\t\r\n]+).*\n@@ ", re.MULTILINE)


def is_outside(file: str) -> bool:
    """`patch` refuses a name with `..` in it. A notebook gets a copy instead."""
    return not (file.endswith(".ipynb") or Path(file).resolve().is_relative_to(Path.cwd()))


def _read(patch: Path) -> bytes:
    try:
        with patch.open("rb") as file:
            content = file.read(MAX_PATCH_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {patch}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_PATCH_BYTES:
        raise BadInput(f"{patch} is over {MAX_PATCH_BYTES // 2**20} MiB. Give a smaller patch.")
    return content.removeprefix(b"\xef\xbb\xbf")


def patched_copies(patch: Path, folder: Path) -> dict[str, str]:
    """For each file that it changes, where in `folder` its new content is."""
    content = _read(patch)
    names = [Path(os.fsdecode(new)) for _, new in _HEADING.findall(content)]
    if not names:
        raise BadInput(f"{patch} is no unified diff. Give one from `ladder --patch` or `git diff`.")
    strip = int(all(name.parts[0] == "b" for name in names))
    names = [Path(*name.parts[strip:]) for name in names]
    for name in names:
        if name.is_absolute() or ".." in name.parts or not name.is_file():
            raise BadInput(
                f"{patch} changes {name}, which is no file in this folder. Run verify where the "
                "patch was made; it may not add or delete files."
            )
    if not shutil.which("patch"):
        raise BadInput("--patch needs the program `patch`. Install it.")
    # Only --binary keeps a file's own CRLF, and only without it are an editor's taken off.
    for flags in (["--binary"], []):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, folder / name)
        command = ["patch", f"-p{strip}", "--batch", "--forward", "--silent", *flags]
        if not subprocess.run(command, input=content, cwd=folder, capture_output=True).returncode:
            return {str(name.resolve()): str(folder / name) for name in names}
    raise BadInput(
        f"{patch} does not fit the files here. If it is applied already, undo it with "
        f"`patch -R -p{strip}`: the files as they stand are the baseline."
    )
