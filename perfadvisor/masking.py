"""Keeps the tokens and passwords of a command line out of all that is stored or shown."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

MASK = "***"
#: Only such a secret is masked wherever it stands. Any other may also be a word or a number of the
#: command, and is masked only after its name.
_DISTINCTIVE = re.compile(r"(?=.*[A-Za-z].*[A-Za-z])((?=.*[0-9!#$%&*+?^~]).{6,}|.{16,})")
_NAME = re.compile(
    r"(^|_)(pass(wd|phrase)?|pwd?|credentials?|auth(orization)?|cookie|pat|sig(nature)?)$"
    r"|(password|token|secret|dbpass)$|(^|_)secret_"
    r"|(api|access|secret|private|license|auth|account|subscription|job|wandb|comet)_?key(_id)?$"
)
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(pad|eos|bos|eot|unk|sep|cls|mask|image|special|start|end|stop|first|last|next|new|per"
    r"|max|min|num|class|instance|placeholder|initializer|trigger|modifier)_?token$"
)
_NO_SECRET = re.compile(
    r"(?i:|true|false|yes|no|none|null)|[01]|\d*\.\d+|\*+|\$\{?[A-Z_]+\}?|-\w|<\w+>"
)
_ASSIGNMENT = re.compile(
    r"""([A-Za-z][\w.-]*)["']?(?:=|: ?)"""
    r"""(?=(?:(?i:bearer|basic|token) )?("[^"]*"|'[^']*'|[^\s&;,}]+))"""
)
_BY_ITS_FORM = re.compile(
    r"://[^\s/:@]*:((?!\d+/)\S+)@|https?://([^\s/:@]{16,})@|(?i:bearer) +([\w.~+/=-]{6,})"
    r"|\b([a-z]{2,3}_[A-Za-z0-9]{34,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})"
)
#: Each secret, with the name that it was given under.
_known: set[tuple[str, str]] = set()


def _names_a_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower().strip("_+")
    if _NO_SECRET.fullmatch(value) or _OF_A_VOCABULARY.search(name) or name in ("pwd", "oldpwd"):
        return name == "pwd" and not (_NO_SECRET.fullmatch(value) or value.startswith("/"))
    is_random = bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{12,}", value))
    is_a_setting = name in ("sig", "pat") and value.isdecimal()  # sigma, patience
    return bool(_NAME.search(name) and not is_a_setting) or (name.endswith("key") and is_random)


def _secrets_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for before, word in zip(["", *words], words, strict=False):
        is_named = re.fullmatch(r"--?[\w.-]+|[A-Z]\w*|\w+\.[\w.]+", before) and not word.startswith(
            "--"
        )
        if is_named and _names_a_secret(before, word):
            yield before, word
        name, _, value = word.partition("=")
        if re.fullmatch(r"[\w.+-]+", name) and _names_a_secret(name, value):
            yield name, value
        for name, value in _ASSIGNMENT.findall(word):
            if _names_a_secret(name, value := value.strip("\"'")):
                yield name, value
        yield from (("", "".join(found)) for found in _BY_ITS_FORM.findall(word))
        if " " in word:  # a command of its own, as after `sh -c` or --try
            try:
                inner = shlex.split(word)
            except ValueError:
                inner = word.split()
            yield from _secrets_in(inner) if inner != [word] else ()


def remember(words: Iterable[str]) -> None:
    _known.update(_secrets_in(list(words)))


@functools.cache
def _remember_our_own() -> None:
    remember(sys.argv)
    # A shell may put them into the command, and a script may print them.
    _known.update(e for e in os.environ.items() if len(e[1]) >= 16 and _names_a_secret(*e))


def masked(text: str) -> str:
    _remember_our_own()
    for name, secret in sorted(_known, key=lambda each: -len(each[1])):
        for form in {secret, secret.replace("'", "'\"'\"'")}:
            if form not in text:
                continue
            if _DISTINCTIVE.fullmatch(secret):
                text = text.replace(form, MASK)
            else:
                own = re.sub(r"\W|_", "[-_.]", name.lstrip("-+"))
                before = rf"{own}[\"']?[=:, ]+[\"']?" if name else r"://[^\s/:@]*:|[Bb]earer +"
                text = re.sub(rf"({before}){re.escape(form)}(?!\w)", rf"\1{MASK}", text)
    return text


def masked_data(data: Any) -> Any:
    """For what JSON can hold. In a list, the word before a secret may be its name."""
    _remember_our_own()
    if not _known:
        return data
    if isinstance(data, dict):
        return {masked_data(key): masked_data(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [
            MASK if type(a) is type(b) is str and (a, b) in _known else masked_data(b)
            for a, b in zip([None, *data], data, strict=False)
        ]
    return masked(data) if isinstance(data, str) else data
