"""Downloads a published data set."""

import hashlib
import http.client
import io
import tarfile
import urllib.request
from pathlib import Path

from rich.console import Console
from rich.progress import wrap_file

from perfadvisor.errors import Failure
from perfadvisor.files import write_atomically
from perfadvisor.workload.published import Published

_TIMEOUT_SECONDS = 20
_MAX_BYTES = 2**28  # the largest has 171 MB


def _fetch(url: str, md5: str, title: str) -> bytes:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        size = int(response.headers.get("Content-Length") or _MAX_BYTES)
        with wrap_file(response, size, description=title, console=Console(stderr=True)) as source:
            content = b"".join(source.read(2**20) for _ in range(_MAX_BYTES // 2**20))
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise OSError("the file arrived damaged")
    return content


def download(wanted: Published, root: Path) -> Path:
    """The training files are written last: they mark the copy as whole."""
    folder = root / wanted.folder
    for url, md5 in wanted.downloads.items():
        try:
            content = _fetch(url, md5, wanted.title)
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, http.client.HTTPException) as error:
            raise Failure(
                f"could not download {wanted.title} to {folder} "
                f"({getattr(error, 'reason', error)}). To go on offline, use --data synthetic, "
                f"or unpack a copy of {url} and give its folder to --data."
            ) from None
        if not url.endswith(".tar.gz"):
            write_atomically(folder / url.rpartition("/")[2], content)
            continue
        with tarfile.open(fileobj=io.BytesIO(content)) as members:
            for name in (*wanted.test, *wanted.train):
                member = members.extractfile(f"{wanted.folder}/{name}")
                assert member is not None
                write_atomically(folder / name, member.read())
    return folder
