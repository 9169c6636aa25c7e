"""Turns the recommended optimizations into edits of the user's own files."""

import ast
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.attach.source import Source, called_name
from perfadvisor.attach.summary import Sight, of_kind, shown_path
from perfadvisor.hooks import Edit
from perfadvisor.measure.cards import Card
from perfadvisor.report.results import Advice

#: Beyond these, an argument that an edit sets might already be given by position.
_MOST_POSITIONAL = {"loader": 5, "optimizer": 6, "zero_grad": 0, "copy": 1}
_OLD_STATE = "# only for a new run: a fused optimizer mixes up state saved in the old layout"


class Editor:
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status
        self._sources: dict[str, Source | None] = {}

    def advise(self, card: Card) -> list[Advice]:
        if option := card.framework_options.get(self._status["framework"] or ""):
            return [Advice(optimization=card.name, code=self._filled(option, card))]
        found = [advice for edit in card.patch for advice in self._apply(card, edit)]
        fallback = Advice(optimization=card.name, code=card.edit or "its plugin names no edit")
        unique = {advice.model_dump_json(): advice for advice in found}
        return list(unique.values()) or [fallback]

    def changed_files(self) -> dict[str, bytes]:
        sources = {file: source for file, source in self._sources.items() if source}
        return {file: source.changed() for file, source in sources.items() if source.diff(file)}

    def diff(self) -> bytes:
        sources = [(file, source) for file, source in sorted(self._sources.items()) if source]
        return b"".join(source.diff(os.path.relpath(file)) for file, source in sources)

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            self._sources[file] = None
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                self._sources[file] = Source(Path(file))
        return self._sources[file]

    def _files(self) -> list[str]:
        """The user's files that took part, the script itself first."""
        sites = (site for sight in self._status["sights"] for site in reversed(sight["stack"]))
        return list(dict.fromkeys(site["file"] for site in sites))

    def _filled(self, code: str, card: Card) -> str:
        known = {**card.settings, "choice": card.choice or "", "device": self._status["device"]}
        for name, value in known.items():
            code = code.replace(f"{{{name}}}", str(value))
        return code

    def _apply(self, card: Card, edit: Edit) -> Iterator[Advice]:
        code = self._filled(edit.code, card)
        if edit.at == "start":
            places = self._at_start(code)
        elif edit.at == "call":
            places = self._replace_calls(edit.name, code)
        else:
            method = {"model": self._after_model, "forward": self._around_forward}.get(edit.at)
            sights = [s for s in of_kind(self._status, edit.at) if edit.name in ("", s.get("name"))]
            places = (
                (method(sight, code) if method else None)
                or self._in_call(sight, code, bool(method))
                for sight in sights
                if sight["stack"]
            )
        for file, line, text, in_patch in places:
            yield Advice(
                optimization=card.name,
                file=shown_path(file),
                line=line,
                code=text,
                in_patch=in_patch,
            )

    def _calls(self, sight: Sight) -> Iterator[tuple[str, Source, ast.Call]]:
        for site in sight["stack"]:
            source = self._source(site["file"])
            if source and (call := source.call_at(site)):
                yield site["file"], source, call

    def _in_call(self, sight: Sight, code: str, by_hand: bool) -> tuple[str, int, str, bool]:
        site = sight["stack"][0]
        if by_hand:
            return site["file"], site["line"], code.replace("{model}", "model"), False
        name = sight.get("name", sight["kind"])
        for file, source, call in self._calls(sight):
            by_position = len(call.args) > _MOST_POSITIONAL[sight["kind"]]
            if called_name(call) == name and not by_position:
                source.set_keyword(call, *code.split("=", 1))
                return file, call.lineno, f"{name}(..., {code})", True
        return site["file"], site["line"], f"{name}(..., {code})", False

    def _resumes_a_fused_optimizer(self) -> bool:
        sources = filter(None, map(self._source, self._files()))
        loads = any(called_name(call) == "load_state_dict" for s in sources for call in s.calls())
        return loads and any(each.get("fused") for each in of_kind(self._status, "optimizer"))

    def _after_model(self, sight: Sight, code: str) -> tuple[str, int, str, bool] | None:
        if "memory_format" in code and self._resumes_a_fused_optimizer():
            site = sight["stack"][0]
            return (
                site["file"],
                site["line"],
                f"{code.replace('{model}', 'model')}  {_OLD_STATE}",
                False,
            )
        for file, source, call in self._calls(sight):
            statement = source.statement_of(call)
            if isinstance(statement, ast.Return):
                continue  # the caller has the name for it
            if not isinstance(statement, ast.Assign | ast.AnnAssign):
                return None
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            # In `model = DDP(Net())` it would have to come before the wrapper.
            named = isinstance(target, ast.Name | ast.Attribute) and source.starts_with(
                statement, call
            )
            if not named or not source.import_torch():
                return None
            line = code.replace("{model}", source.text_of(target))
            source.insert_after(statement, line)
            return file, statement.end_lineno or 0, f"after this line: {line}", True
        return None

    def _around_forward(self, sight: Sight, code: str) -> tuple[str, int, str, bool] | None:
        for file, source, call in self._calls({"stack": sight["stack"][:1]}):
            statement = source.statement_of(call)
            if statement and source.import_torch() and source.wrap(statement, code):
                cast = ".float()" if sight["gives_tensor"] else ""
                source.append(call, cast)
                return file, statement.lineno, f"with {code}: {source.text_of(call)}{cast}", True
        return None

    def _replace_calls(self, name: str, code: str) -> Iterator[tuple[str, int, str, bool]]:
        for file in self._files():
            source = self._source(file)
            for call in source.calls() if source else ():
                if source and called_name(call) == name and source.import_torch():
                    source.replace(call, code)
                    yield file, call.lineno, code, True

    def _at_start(self, code: str) -> Iterator[tuple[str, int, str, bool]]:
        target, _, value = code.partition(" = ")
        sources = [(file, source) for file in self._files() if (source := self._source(file))]
        own = [(f, s, node) for f, s in sources for node in s.assignments_to(target) if value]
        for file, source, node in own:  # the script would set it back
            source.replace(node.value, value)
            yield file, node.lineno, code, True
        for file, source in [] if own else sources[:1]:
            if (last := source.last_import()) and source.import_torch():
                source.insert_after(last, code)
                yield file, last.end_lineno or 0, f"after this line: {code}", True


def advise(status: dict[str, Any], cards: Sequence[Card]) -> tuple[list[Advice], Editor]:
    editor = Editor(status)
    found = []
    for card in cards:
        found += editor.advise(card)
        found[-1].caution = card.hurts or None
    return found, editor
