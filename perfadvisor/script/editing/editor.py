"""Makes the mechanical edits of an optimization in the user's own files."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from perfadvisor.hooks import Edit
from perfadvisor.protocol import Observation, Site, Status
from perfadvisor.results.cards import Card
from perfadvisor.results.places import place
from perfadvisor.results.races import Advice
from perfadvisor.script.editing import forward
from perfadvisor.script.editing.source import Source, called_name, is_fixed, last_name
from perfadvisor.worker import notebook

#: Beyond these, an argument that an edit sets might already be given by position.
_MOST_POSITIONAL = {"loader": 5, "optimizer": 6, "zero_grad": 0, "copy": 1}
#: The file, the line, the code to show, and whether the patch has it.
Place = tuple[str, int, str, bool]
_OLD_STATE = "# only for a new run: a fused optimizer mixes up state saved in the old layout"
_MODELS_METHOD = re.compile(r"\{model\}\.(\w+)\(")


def _advice(card: Card, places: Iterator[Place]) -> list[Advice]:
    found = []
    for file, line, code, in_patch in dict.fromkeys(places):
        where = place(file, line)
        advice = Advice(optimization=card.name, code=code, in_patch=in_patch and not where.cell)
        advice.file, advice.line, advice.cell = where.file, where.line, where.cell
        found.append(advice)
    return found


class Editor:
    def __init__(self, status: Status) -> None:
        assert status.script is not None
        self._facts, self._device = status.script, status.device
        self._sources: dict[str, Source | None] = {}
        #: As "NAME=VALUE": the variables that an edit would have cut off from their effect.
        self.variables: list[str] = []

    def edit(self, card: Card, edits: Sequence[Edit]) -> list[Advice]:
        return _advice(card, (each for edit in edits for each in self._places(card, edit)))

    def set_trainers_options(self, card: Card, owner: str, values: dict[str, str]) -> list[Advice]:
        """In each call of `owner`, or of a class whose name ends in that."""
        places = (
            self._set_keyword(file, source, call, name, value)
            for file, source in self._editable()
            for call in source.calls()
            if called_name(call).endswith(owner)
            for name, value in values.items()
            if "torch." not in value or source.import_torch()
        )
        return _advice(card, places)

    def changed_files(self) -> dict[str, bytes]:
        return {file: source.changed() for file, source in self._patched() if source.diff(file)}

    def diff(self) -> bytes:
        return b"".join(source.diff(os.path.relpath(file)) for file, source in self._patched())

    def _patched(self) -> list[tuple[str, Source]]:
        """A notebook's edits are only named: a diff of its JSON would not survive a save."""
        sources = sorted(self._sources.items())
        return [
            (file, each) for file, each in sources if each and not file.endswith(notebook.SUFFIX)
        ]

    def _source(self, file: str) -> Source | None:
        if file not in self._sources:
            self._sources[file] = None
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                self._sources[file] = Source(Path(file))
        return self._sources[file]

    def _editable(self) -> list[tuple[str, Source]]:
        """The user's files that took part, the script itself first."""
        sites = (site for seen in self._facts.observations for site in reversed(seen.stack))
        files = dict.fromkeys(site.file for site in sites)
        return [(file, source) for file in files if (source := self._source(file))]

    def _places(self, card: Card, edit: Edit) -> Iterator[Place]:
        code = card.filled(edit.code)
        if edit.at not in ("forward", "model"):  # which have the script's own device at hand
            code = code.replace("{device}", self._device)
        if edit.at == "start":
            return self._at_start(code)
        if edit.at == "call":
            return self._replace_calls(edit.name, code)
        if edit.at == "keyword":
            return self._set_keywords(edit.name, *code.split("=", 1))
        method = {"model": self._after_model, "forward": self._around_forward}.get(edit.at)
        observations = [s for s in self._facts.of_kind(edit.at) if edit.name in ("", s.name)]
        return (
            (method(seen, code) or self._by_hand(seen, code))
            if method
            else self._in_call(seen, code)
            for seen in observations
            if seen.stack
        )

    def _calls(self, sites: list[Site]) -> Iterator[tuple[str, Source, ast.Call]]:
        for site in sites:
            source = self._source(site.file)
            if source and (call := source.call_at(site)):
                yield site.file, source, call

    def _by_hand(self, seen: Observation, code: str) -> Place:
        code = code.replace('"{device}"', "device.type").replace("{device}", self._device)
        return seen.stack[0].file, seen.stack[0].line, code.replace("{model}", "model"), False

    def _from_elsewhere(self, file: str, source: Source, old: ast.expr, new: str) -> Place:
        self.variables.append(f"{last_name(old)}={as_typed(new)}")
        return file, old.lineno, f"make {source.text_of(old)} {new}, where it comes from", False

    def _set_keyword(self, file: str, source: Source, call: ast.Call, name: str, new: str) -> Place:
        given = {keyword.arg: keyword for keyword in call.keywords}
        if (own := given.get(name)) and (constant := source.constant_behind(own)):
            source.replace(constant, new)
            return file, constant.lineno, f"{source.text_of(own.value)} = {new}", True
        if own and not is_fixed(own.value):
            return self._from_elsewhere(file, source, own.value, new)
        count = given.get("num_workers")
        if name == "persistent_workers" and count and not is_fixed(count.value):
            new = f"{_operand(source, count.value)} > 0"  # or a count of 0 would now raise
        source.set_keyword(call, name, new)
        return file, call.lineno, f"{called_name(call)}(..., {name}={new})", True

    def _in_call(self, seen: Observation, code: str) -> Place:
        name = seen.name or seen.kind
        for file, source, call in self._calls(seen.stack):
            if called_name(call) == name and len(call.args) <= _MOST_POSITIONAL[seen.kind]:
                return self._set_keyword(file, source, call, *code.split("=", 1))
        return self._by_hand(seen, f"{name}(..., {code})")

    def _resumes_a_fused_optimizer(self) -> bool:
        calls = (call for _, source in self._editable() for call in source.calls())
        loads = any(called_name(call) == "load_state_dict" for call in calls)
        return loads and any(each.fused for each in self._facts.of_kind("optimizer"))

    def _after_model(self, seen: Observation, code: str) -> Place | None:
        if "memory_format" in code and self._resumes_a_fused_optimizer():
            return self._by_hand(seen, f"{code}  {_OLD_STATE}")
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
            line = _MODELS_METHOD.sub(lambda found: _torchs_method(seen, found[1]), code)
            if not named or ("torch." in line and not source.import_torch()):
                return None
            line = line.replace('"{device}"', "next({model}.parameters()).device.type")
            line = line.replace("{device}", self._device).replace(", )", ")")
            line = line.replace("{model}", source.text_of(target))
            source.insert_after(statement, line)
            return (
                file,
                statement.end_lineno or 0,
                f"after this line: {' '.join(line.split())}",
                True,
            )
        return None

    def _around_forward(self, seen: Observation, code: str) -> Place | None:
        for file, source, call in self._calls(seen.stack) if "autocast" in code else ():
            if own := forward.own_autocast(source, call):
                return file, own.lineno, f"turn on the script's own {source.text_of(own)}", False
        code = re.sub(r'(?<!")\{device\}|\{device\}(?!")', self._device, code)
        for file, source, call in self._calls(seen.stack[:1]) if seen.is_direct else ():
            sites = [each.stack[0] for each in self._facts.of_kind("forward") if each.stack]
            statements = [s.statement_of(c) for f, s, c in self._calls(sites) if f == file]
            is_alone = statements.count(source.statement_of(call)) == 1
            if shown := forward.put_in_context(source, call, seen, code, is_alone):
                return file, call.lineno, shown, True
        return None

    def _set_keywords(self, function: str, name: str, value: str) -> Iterator[Place]:
        for file, source in self._editable():
            for call in source.calls():
                is_passed = any(keyword.arg == name for keyword in call.keywords)
                if called_name(call) == function if function else is_passed:
                    yield self._set_keyword(file, source, call, name, value)

    def _replace_calls(self, name: str, code: str) -> Iterator[Place]:
        for file, source in self._editable():
            for call in (call for call in source.calls() if called_name(call) == name):
                tests = [n.test for n in source.ancestors(call) if isinstance(n, ast.If)]
                given = [*call.args, *(keyword.value for keyword in call.keywords)]
                given += (test for test in tests if "__name__" not in ast.unparse(test))
                if chosen := [each for each in given if not isinstance(each, ast.Constant)]:
                    yield self._from_elsewhere(file, source, chosen[0], str("False" not in code))
                elif source.import_torch():
                    source.replace(call, code)
                    yield file, call.lineno, code, True

    def _at_start(self, code: str) -> Iterator[Place]:
        target, _, value = code.partition(" = ")
        sources = self._editable()
        own = [(f, s, node) for f, s in sources for node in s.assignments_to(target) if value]
        for file, source, node in own:  # the script would set it back
            if is_fixed(node.value):
                source.replace(node.value, value)
                yield file, node.lineno, code, True
            else:
                yield self._from_elsewhere(file, source, node.value, value)
        for file, source in [] if own else sources[:1]:
            if (last := source.last_import()) and source.import_torch():
                source.insert_after(last, code)
                yield file, last.end_lineno or 0, f"after this line: {code}", True


def as_typed(value: str) -> str:
    """A Python literal, as on a command line."""
    return value.lower() if value in ("True", "False") else value.strip("\"'")


def _operand(source: Source, value: ast.expr) -> str:
    is_tight = isinstance(value, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return source.text_of(value) if is_tight else f"({source.text_of(value)})"


def _torchs_method(model: Observation, name: str) -> str:
    """The start of a call that reaches torch's own method, where the model has another."""
    if name not in model.own_methods:
        return f"{{model}}.{name}("
    if model.inner:
        return f"{{model}}.{model.inner}.{name}("
    return f"torch.nn.Module.{name}({{model}}, "
