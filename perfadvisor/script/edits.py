"""Turns the recommended optimizations into edits of the user's own files."""

import ast
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfadvisor.hooks import Edit
from perfadvisor.protocol import Observation, Site, Status
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Advice
from perfadvisor.script.source import Source, called_name
from perfadvisor.script.summary import shown_path

#: Beyond these, an argument that an edit sets might already be given by position.
_MOST_POSITIONAL = {"loader": 5, "optimizer": 6, "zero_grad": 0, "copy": 1}
#: The file, the line, the code to show, and whether the patch has it.
Place = tuple[str, int, str, bool]
_OLD_STATE = "# only for a new run: a fused optimizer mixes up state saved in the old layout"


class Editor:
    def __init__(self, status: Status) -> None:
        assert status.script is not None
        self._facts, self._device = status.script, status.device
        self._sources: dict[str, Source | None] = {}

    def advise(self, card: Card) -> list[Advice]:
        if option := card.framework_options.get(self._facts.framework or ""):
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
        sites = (site for seen in self._facts.observations for site in reversed(seen.stack))
        return list(dict.fromkeys(site.file for site in sites))

    def _filled(self, code: str, card: Card) -> str:
        known = {**card.settings, "choice": card.choice or "", "device": self._device}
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
            observations = [s for s in self._facts.of_kind(edit.at) if edit.name in ("", s.name)]
            places = (
                (method(seen, code) if method else None) or self._in_call(seen, code, bool(method))
                for seen in observations
                if seen.stack
            )
        for file, line, text, in_patch in places:
            file = shown_path(file)
            yield Advice(optimization=card.name, file=file, line=line, code=text, in_patch=in_patch)

    def _calls(self, sites: list[Site]) -> Iterator[tuple[str, Source, ast.Call]]:
        for site in sites:
            source = self._source(site.file)
            if source and (call := source.call_at(site)):
                yield site.file, source, call

    def _in_call(self, seen: Observation, code: str, by_hand: bool) -> Place:
        site = seen.stack[0]
        if by_hand:
            return site.file, site.line, code.replace("{model}", "model"), False
        name = seen.name or seen.kind
        for file, source, call in self._calls(seen.stack):
            by_position = len(call.args) > _MOST_POSITIONAL[seen.kind]
            if called_name(call) == name and not by_position:
                source.set_keyword(call, *code.split("=", 1))
                return file, call.lineno, f"{name}(..., {code})", True
        return site.file, site.line, f"{name}(..., {code})", False

    def _resumes_a_fused_optimizer(self) -> bool:
        sources = filter(None, map(self._source, self._files()))
        loads = any(called_name(call) == "load_state_dict" for s in sources for call in s.calls())
        return loads and any(each.fused for each in self._facts.of_kind("optimizer"))

    def _after_model(self, seen: Observation, code: str) -> Place | None:
        if "memory_format" in code and self._resumes_a_fused_optimizer():
            site = seen.stack[0]
            return site.file, site.line, f"{code.replace('{model}', 'model')}  {_OLD_STATE}", False
        for file, source, call in self._calls(seen.stack):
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

    def _around_forward(self, seen: Observation, code: str) -> Place | None:
        for file, source, call in self._calls(seen.stack[:1]):
            statement = source.statement_of(call)
            if statement and source.import_torch() and source.wrap(statement, code):
                cast = ".float()" if seen.gives_tensor else ""
                source.append(call, cast)
                return file, statement.lineno, f"with {code}: {source.text_of(call)}{cast}", True
        return None

    def _replace_calls(self, name: str, code: str) -> Iterator[Place]:
        for file in self._files():
            source = self._source(file)
            for call in source.calls() if source else ():
                if source and called_name(call) == name and source.import_torch():
                    source.replace(call, code)
                    yield file, call.lineno, code, True

    def _at_start(self, code: str) -> Iterator[Place]:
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


def advise(status: Status, cards: Sequence[Card]) -> tuple[list[Advice], Editor]:
    editor = Editor(status)
    found = []
    for card in cards:
        found += editor.advise(card)
        found[-1].caution = card.hurts or None
    return found, editor
