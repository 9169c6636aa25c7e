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
    """Whether a patch cannot reach the file, since `patch` refuses a name with `..` in it.

    A notebook is never outside, because it gets an edited copy instead.
    """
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
    """Apply the patch to copies in `folder`. Return the path of each changed file's copy."""
    content = _read(patch)
    names = [Path(os.fsdecode(new)) for _, new in _HEADING.findall(content)]
    if not names:
        raise BadInput(
            f"{patch} is not a unified diff. Give one from `ladder --patch` or `git diff`."
        )
    strip = int(all(name.parts[0] == "b" for name in names))
    names = [Path(*name.parts[strip:]) for name in names]
    for name in names:
        if name.is_absolute() or ".." in name.parts or not name.is_file():
            raise BadInput(
                f"{patch} changes {name}, which is not a file in this folder. Run verify where "
                "the patch was made. A patch may not add or delete files."
            )
    if not shutil.which("patch"):
        raise BadInput("--patch needs the program `patch`. Install it.")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(name, folder / name)
    command = ["patch", f"-p{strip}", "--batch", "--forward"]
    # A file with CRLF endings needs --binary. Without it, `patch` strips CRs that an editor added.
    if any(b"\r\n" in name.read_bytes() for name in names):
        command.append("--binary")
    done = subprocess.run(command, input=content, cwd=folder, capture_output=True)
    if done.returncode:
        lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        causes = [line for line in lines if re.match(r"Hunk .* FAILED|Reversed|patch: ", line)]
        cause = f" ({causes[0].rstrip('.')})" if causes else ""
        raise BadInput(
            f"{patch} does not fit the files here{cause}. If it is applied already, undo it with "
            f"`patch -R -p{strip}`, since the unpatched files are the baseline."
        )
    return {str(name.resolve()): str(folder / name) for name in names}
