"""Downloads CIFAR-100 into the cache."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
from pathlib import Path

from rich.console import Console
from rich.progress import wrap_file

from perfadvisor.errors import Failure
from perfadvisor.files import cache_folder, write_atomically

CIFAR100_FOLDER = "cifar-100-python"
URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
SIZE_BYTES = 169_001_437
_TIMEOUT_SECONDS = 20


def download_cifar100(scratch: Path) -> Path:
    folder = cache_folder() / CIFAR100_FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (scratch / "cifar100.tar.gz").open("w+b") as archive:
            with (
                urllib.request.urlopen(URL, timeout=_TIMEOUT_SECONDS) as response,
                wrap_file(
                    response, SIZE_BYTES, description="CIFAR-100", console=Console(stderr=True)
                ) as source,
            ):
                shutil.copyfileobj(source, archive)
            archive.seek(0)
            digest = hashlib.file_digest(archive, lambda: hashlib.md5(usedforsecurity=False))
            if digest.hexdigest() != MD5:
                raise OSError("the file arrived damaged")
            archive.seek(0)
            with tarfile.open(fileobj=archive) as members:
                for name in ("meta", "test", "train"):  # `train` last: it marks the copy as whole
                    member = members.extractfile(f"{CIFAR100_FOLDER}/{name}")
                    assert member is not None
                    write_atomically(folder / name, member.read())
    except (OSError, http.client.HTTPException) as error:
        raise Failure(
            f"could not download CIFAR-100 ({getattr(error, 'reason', error)}). To go on offline, "
            f"use --data synthetic, or unpack a copy of {URL} and give its folder to --data."
        ) from None
    return folder
