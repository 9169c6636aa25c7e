"""Masks a command line's tokens and passwords in everything that is stored or shown."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MASK = "***"
#: A secret that matches this is masked wherever it appears. Any other could also be an ordinary
#: word or number, so it is masked only where it follows its name.
_DISTINCTIVE = re.compile(r"(?=.*[A-Za-z].*[A-Za-z])((?=.*[0-9!#$%&*+?^~]).{6,}|.{16,})")
_SECRET_NAME = re.compile(
    r"(^|_)(pass(wd|phrase)?|pwd?|credentials?|auth(orization)?|cookie|pat|sig(nature)?)$"
    r"|(password|token|secret|dbpass)$|(^|_)secret_"
    r"|(api|access|secret|private|license|auth|account|subscription|job|wandb|comet)_?key(_id)?$"
)
#: Names such as `pad_token` refer to a tokenizer's vocabulary, not to a secret.
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|eos|bos|eot|unk|sep|cls|mask|image|special|start|end|stop|first|last|next|new|per"
    r"|max|min|num|class|instance|placeholder|initializer|trigger|modifier)_?token$"
)
_ORDINARY_VALUE = re.compile(
    r"(?i:|true|false|yes|no|none|null)|[01]|\d*\.\d+|\*+|\$\{?[A-Z_]+\}?|-\w|<\w+>"
)
_ASSIGNMENT = re.compile(
    r"""([A-Za-z][\w.-]*)["']?(?:=|: ?)"""
    r"""(?=(?:(?i:bearer|basic|token) )?("[^"]*"|'[^']*'|[^\s&;,}]+))"""
)
#: Matches secrets that need no name: passwords in URLs, bearer tokens and well-known key formats.
_SECRET_FORMAT = re.compile(
    r"://[^\s/:@]*:((?!\d+/)\S+)@|https?://([^\s/:@]{16,})@|(?i:bearer) +([\w.~+/=-]{6,})"
    r"|\b([a-z]{2,3}_[A-Za-z0-9]{34,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})"
)
#: Each secret seen so far, as (the name that it was given under, its value).
_known: set[tuple[str, str]] = set()


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower().strip("_+")
    if (
        _ORDINARY_VALUE.fullmatch(value)
        or _VOCABULARY_TOKEN.search(name)
        or name in ("pwd", "oldpwd")
    ):
        return name == "pwd" and not (_ORDINARY_VALUE.fullmatch(value) or value.startswith("/"))
    is_random = bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{12,}", value))
    is_a_setting = name in ("sig", "pat") and value.isdecimal()  # sigma, patience
    return bool(_SECRET_NAME.search(name) and not is_a_setting) or (
        name.endswith("key") and is_random
    )


def _secrets_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (name, secret) for each secret in the words of a command."""
    for previous, word in zip(["", *words], words, strict=False):
        is_named = re.fullmatch(
            r"--?[\w.-]+|[A-Z]\w*|\w+\.[\w.]+", previous
        ) and not word.startswith("--")
        if is_named and _is_secret(previous, word):
            yield previous, word
        name, _, value = word.partition("=")
        if re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
            yield name, value
        for name, value in _ASSIGNMENT.findall(word):
            if _is_secret(name, value := value.strip("\"'")):
                yield name, value
        yield from (("", "".join(groups)) for groups in _SECRET_FORMAT.findall(word))
        if " " in word:  # it may be a nested command, as after `sh -c` or --try
            try:
                inner = shlex.split(word)
            except ValueError:
                inner = word.split()
            yield from _secrets_in(inner) if inner != [word] else ()


def remember(words: Iterable[str]) -> None:
    """Find the secrets in a command's words, and mask them from now on."""
    _known.update(_secrets_in(list(words)))


@functools.cache
def _remember_process_secrets() -> None:
    remember(sys.argv)
    # A shell may expand these variables into the command, and a script may print them.
    _known.update(item for item in os.environ.items() if len(item[1]) >= 16 and _is_secret(*item))


def masked(text: str) -> str:
    _remember_process_secrets()
    for name, secret in sorted(_known, key=lambda entry: -len(entry[1])):
        for form in {secret, secret.replace("'", "'\"'\"'")}:
            if form not in text:
                continue
            if _DISTINCTIVE.fullmatch(secret):
                text = text.replace(form, MASK)
            else:
                name_pattern = re.sub(r"\W|_", "[-_.]", name.lstrip("-+"))
                prefix = (
                    rf"{name_pattern}[\"']?[=:, ]+[\"']?" if name else r"://[^\s/:@]*:|[Bb]earer +"
                )
                text = re.sub(rf"({prefix}){re.escape(form)}(?!\w)", rf"\1{MASK}", text)
    return text


def masked_data(data: Any) -> Any:
    """Mask the secrets in JSON-like data. In a list, the item before a secret may be its name."""
    _remember_process_secrets()
    if not _known:
        return data
    if isinstance(data, dict):
        return {masked_data(key): masked_data(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [
            MASK
            if type(previous) is type(item) is str and (previous, item) in _known
            else masked_data(item)
            for previous, item in zip([None, *data], data, strict=False)
        ]
    return masked(data) if isinstance(data, str) else data
