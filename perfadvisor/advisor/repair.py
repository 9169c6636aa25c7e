"""Repairs the invalid JSON that the PyTorch profiler is known to have written."""

import re

KNOWN_CAUSE = (
    "The profiler is known to write bare quotes, backslashes and control characters into names and "
    "recorded inputs. Record it again with a newer torch, or without record_shapes and with_stack."
)
# Control characters become spaces, which is safe inside a string and between values alike.
_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)
_BACKSLASH = re.compile(rb'(\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})|\\')
# A string may hold bare quotes, so it ends only where the next key or the object's end follows.
_TEXT = re.compile(
    rb'("(?:name|traceName|Call stack|labels)" *: *")(.*?)'
    rb'(" *(?:, *"[\w ]+" *:|\} *[,}\]]|\} *\Z)|\Z)'
)
_NO_VALUE = re.compile(rb'(" *: *)(?:-?(?i:inf|infinity|nan)|undefined|default_pg|(?<= ))( *[,}])')
_INPUTS = re.compile(rb'("Concrete Inputs" *: *)\[.*?(\] *(?:, *"[\w ]+" *:|\})|\Z)')


def _escaped(match: re.Match[bytes]) -> bytes:
    text = re.sub(rb'(\\.)|["\\]', lambda escape: escape[1] or b"\\" + escape[0], match[2])
    return match[1] + text + match[3]


def repair(content: bytes) -> bytes:
    content = content.decode(errors="replace").encode().translate(_CONTROL_TO_SPACE)
    content = _INPUTS.sub(rb"\1[\2", content)
    content = _TEXT.sub(_escaped, content)
    content = _BACKSLASH.sub(lambda escape: escape[1] or b"\\\\", content)
    content = _NO_VALUE.sub(rb"\1null\2", content)
    return re.sub(rb"\} *,( *\])", rb"}\1", content)
