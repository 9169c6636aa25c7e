"""The user's files that took part in a training, with the changes made to them so far."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from perfadvisor.protocol import ScriptFacts, Site
from perfadvisor.script.editing.patch_file import is_outside
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import MAX_SOURCE_BYTES, Syntax, read_syntax
from perfadvisor.worker import notebook


@dataclass(frozen=True)
class Place:
    """An edit as it is shown to the user. If `is_made` is False, the user must make it by hand."""

    file: str
    line: int
    code: str
    is_made: bool = True

    @classmethod
    def at(cls, syntax: Syntax, node: cst.CSTNode, code: str, is_made: bool = True) -> "Place":
        return cls(str(syntax.path), syntax.line(node), code, is_made)


class Project:
    def __init__(self, facts: ScriptFacts) -> None:
        observations = [
            *facts.observations,
            *(framework.call for framework in facts.frameworks if framework.call),
        ]
        #: The script itself comes first.
        self.files = list(
            dict.fromkeys(
                site.file for observation in observations for site in reversed(observation.stack)
            )
        )
        self._sources: dict[str, Source | None] = {}

    def source(self, file: str) -> Source | None:
        if file not in self._sources:
            syntax = None if is_outside(file) else read_syntax(Path(file))
            self._sources[file] = Source(syntax) if syntax else None
        return self._sources[file]

    def syntax(self, file: str) -> Syntax | None:
        source = self.source(file)
        return source.syntax if source else None

    def source_of(self, syntax: Syntax) -> Source:
        return next(
            source for source in self._sources.values() if source and source.syntax is syntax
        )

    def call_at(self, site: Site, name: str = "") -> tuple[Source, cst.Call] | None:
        source = self.source(site.file)
        call = source.syntax.call_at(site, name) if source else None
        return (source, call) if source and call else None

    def _mentions(self, file: str, word: str) -> bool:
        """Whether the file contains the word. Searching a file costs far less than parsing it."""
        if file.endswith(notebook.SUFFIX):
            return bool((syntax := self.syntax(file)) and word in syntax.text)
        # A file that cannot be read cannot be edited either.
        with contextlib.suppress(OSError), Path(file).open("rb") as opened:
            return word.encode() in opened.read(MAX_SOURCE_BYTES)
        return False

    def mentioning(self, word: str) -> list[Source]:
        files = (file for file in self.files if self._mentions(file, word))
        return list(filter(None, map(self.source, files)))

    def is_imported(self, syntax: Syntax, name: str) -> bool:
        """Whether another of the script's files may import this name from the given file."""
        path = syntax.path
        module = re.escape(path.parent.name if path.stem == "__init__" else path.stem)
        others = (
            source.syntax.text for source in self.mentioning(name) if source.syntax is not syntax
        )
        return any(re.search(rf"(?m)^\s*(from|import)\b.*\b{module}\b", text) for text in others)

    def changed_files(self) -> dict[str, bytes]:
        changed = ((file, source and source.changed()) for file, source in self._sources.items())
        return {file: content for file, content in changed if content}

    def diff(self) -> bytes:
        """Return a unified diff. It omits notebooks, whose JSON changes whenever they are saved."""
        return b"".join(
            source.diff(os.path.relpath(file))
            for file, source in sorted(self._sources.items())
            if source and not file.endswith(notebook.SUFFIX)
        )
