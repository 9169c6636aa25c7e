"""Errors that the user sees as one message with no traceback, and helpers for wording them."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """perfadvisor could not do what it was asked. The message says why."""

    exit_code = 1


class BadInput(Failure):
    """The command line or a file that it names is wrong."""

    exit_code = 2


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"


def unknown(kind: str, name: str, known: Iterable[str], choices: str = "") -> BadInput:
    """Return the error for an unknown name, with the closest match and the valid choices."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return BadInput(f"unknown {kind} {name!r}.{hint} Choose from: {choices or ', '.join(names)}.")


def size_of(byte_count: float) -> str:
    """Return a number of bytes with three digits and a unit, such as "1.25 GiB"."""
    power = max(1, min(3, (int(byte_count).bit_length() - 1) // 10))
    value = byte_count / 1024**power
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {'KMG'[power - 1]}iB"
