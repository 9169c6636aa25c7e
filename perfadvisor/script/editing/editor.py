"""Makes an optimization's automatic edits in the user's own files."""

import re
from collections.abc import Collection, Iterator, Sequence

import libcst as cst

from perfadvisor.hooks import Edit
from perfadvisor.protocol import Observation, Status
from perfadvisor.results.places import place
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Advice
from perfadvisor.script.editing import forward, functions, models, snippets
from perfadvisor.script.editing.frameworks import FrameworkEdit
from perfadvisor.script.editing.keywords import Keywords, given_value
from perfadvisor.script.editing.project import Place, Project
from perfadvisor.script.editing.source import Source
from perfadvisor.script.editing.syntax import (
    Syntax,
    called_name,
    code_of,
    is_literal,
    keyword_of,
    positional,
)

#: If a call has more positional arguments, it may already pass the one that an edit would set.
_MAX_POSITIONAL = {"loader": 5, "optimizer": 6, "zero_grad": 0, "copy": 1}
_RESUME_WARNING = "# only for a new run: a fused optimizer mixes up state saved in the old layout"


def _advice(plugin: PluginInfo, places: Iterator[Place]) -> list[Advice]:
    """Make the edits by consuming `places`, and return a piece of advice for each."""
    try:
        distinct = dict.fromkeys(places)
    except (cst.ParserSyntaxError, RecursionError) as error:
        is_invalid = isinstance(error, cst.ParserSyntaxError)
        why = "its code is not valid Python" if is_invalid else "the file is nested too deeply"
        return [Advice(optimization=plugin.name, code=plugin.recipe or plugin.name, withheld=why)]
    result = []
    for edit in distinct:
        where = place(edit.file, edit.line)
        advice = Advice(optimization=plugin.name, code=edit.code, in_patch=edit.is_made)
        advice.file, advice.line, advice.cell = where.file, where.line, where.cell
        result.append(advice)
    return result


def _split_keyword(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    return name.strip(), value.strip()


def _accepts_keyword(observation: Observation, keyword: str) -> bool:
    return observation.is_direct and (observation.accepts is None or keyword in observation.accepts)


def _always_is(syntax: Syntax, callee: cst.BaseExpression, name: str) -> bool:
    """Whether `callee` is always the class `name`: directly, by an alias, or in a `partial`."""
    if isinstance(callee, cst.Call):
        is_partial = called_name(callee) == "partial" and bool(callee.args)
        return is_partial and _always_is(syntax, callee.args[0].value, name)
    names = {code_of(callee), *syntax.full_names(callee)}
    if any(dotted.rpartition(".")[2] == name for dotted in names):
        return True
    bindings = syntax.bindings(callee.value, callee) if isinstance(callee, cst.Name) else []
    value = syntax.assigned_value(bindings[0]) if len(bindings) == 1 else None
    return value is not None and value is not callee and _always_is(syntax, value, name)


class Editor:
    def __init__(self, status: Status) -> None:
        assert status.script is not None
        self._facts, self._device = status.script, status.device
        self._project = Project(status.script)
        self._keywords = Keywords(self._project)

    @property
    def outside(self) -> list[tuple[str, str]]:
        """The variables that could not be changed in the code, with the values that they need."""
        return self._keywords.outside

    def changed_files(self) -> dict[str, bytes]:
        return self._project.changed_files()

    def diff(self) -> bytes:
        return self._project.diff()

    def edit(self, plugin: PluginInfo, edits: Sequence[Edit]) -> list[Advice]:
        return _advice(
            plugin, (location for edit in edits for location in self._places(plugin, edit))
        )

    def configure(
        self, plugin: PluginInfo, edit: FrameworkEdit, others: Collection[str]
    ) -> list[Advice]:
        """Edit the framework's call. `others` are the keywords that other edits set there."""
        return _advice(plugin, self._in_frameworks_call(edit, others))

    def _in_frameworks_call(self, edit: FrameworkEdit, others: Collection[str]) -> Iterator[Place]:
        observation = edit.framework.call
        assert observation is not None
        by_hand = Place(observation.stack[0].file, observation.stack[0].line, str(edit), False)
        located = self._project.call_at(observation.stack[0], observation.name)
        if not (located and all(_accepts_keyword(observation, name) for name in edit.keywords)):
            yield by_hand
            return
        source, call = located
        if edit.statement:
            yield self._before_call(source, call, edit.statement) or by_hand
        for name, value in edit.keywords.items():
            yield self._keywords.set(source, call, name, value, observation.stack)
        for name, value in edit.companions.items():
            is_set = name in others or given_value(source.syntax, call, name)
            if not is_set and _accepts_keyword(observation, name):
                yield self._keywords.add(source, call, name, value, is_default=True)

    def _before_call(self, source: Source, call: cst.Call, code: str) -> Place | None:
        owner = code_of(call.func.value) if isinstance(call.func, cst.Attribute) else ""
        # Evaluating any other expression again might create a second object.
        is_named = re.fullmatch(r"[\w.]+", owner) or "{owner}" not in code
        if not (is_named and (statement := source.syntax.statement_of(call))):
            return None
        code = snippets.fitted(code, source.syntax, statement, {"owner": owner})
        if not source.provide_torch(code, statement):
            return None
        source.insert_before(statement, code)
        lines = re.sub(r"\n+", "\n", code).expandtabs(4)
        return Place.at(source.syntax, statement, f"before this line:\n{lines}")

    def _places(self, plugin: PluginInfo, edit: Edit) -> Iterator[Place]:
        code = plugin.filled(edit.code)
        if edit.at not in ("forward", "model"):  # those two use the script's own device
            code = code.replace("{device}", self._device)
        if edit.at == "start":
            return self._at_start(code)
        if edit.at == "call":
            return self._replace_calls(edit.name, code)
        if edit.at == "keyword":
            return self._in_every_call(edit.name, *_split_keyword(code))
        if edit.at in ("return", "callee"):
            return self._at_its_site(edit, code)
        method = {"model": self._after_model, "forward": self._around_forward}.get(edit.at)
        kinds = ("model", "frozen") if edit.at == "model" else (edit.at,)
        return (
            (method or self._in_call)(observation, code) or self._by_hand(observation, code)
            for observation in self._facts.of_kind(*kinds)
            if observation.stack and edit.name in ("", observation.name)
        )

    def _at_its_site(self, edit: Edit, code: str) -> Iterator[Place]:
        file, _, number = edit.site.rpartition(":")
        line = int(number) if number.isdecimal() else 0
        source, made = self._project.source(file) if line else None, None
        if source and edit.at == "return":
            made = functions.replace_returned(source, line, code)
        # TorchScript could not compile the new function.
        elif source and not self._project.mentioning("jit.script"):
            made = functions.replace_callee(source, line, edit.name, code)
        yield made or Place(file, line, code.replace("{input}", "x"), False)

    def _by_hand(self, observation: Observation, code: str) -> Place:
        """Describe an edit that the user must make by hand."""
        if observation.kind in _MAX_POSITIONAL:
            code = f"{observation.name or observation.kind}(..., {code})"
        code = code.replace('"{device}"', "device.type").replace("{device}", self._device)
        code = code.replace("{model}", "model").expandtabs(4)
        return Place(observation.stack[0].file, observation.stack[0].line, code, False)

    def _in_call(self, observation: Observation, code: str) -> Place | None:
        (keyword, value), name = _split_keyword(code), observation.name or observation.kind
        is_constructor = observation.kind in ("loader", "optimizer")
        for depth, site in enumerate(
            observation.stack[:1] if is_constructor else observation.stack
        ):
            if not (located := self._project.call_at(site, name)):
                continue
            source, call = located
            fits = (
                _accepts_keyword(observation, keyword)
                if is_constructor
                else called_name(call) == name
            )
            fits = fits and len(positional(call)) <= _MAX_POSITIONAL[observation.kind]
            if observation.kind == "optimizer":
                # A call in a factory may also build classes that lack the keyword.
                fits = fits and _always_is(source.syntax, call.func, name)
            if fits or (is_constructor and keyword_of(call, keyword)):
                return self._keywords.set(source, call, keyword, value, observation.stack[depth:])
        return None

    def _resumes_a_fused_optimizer(self) -> bool:
        if not any(optimizer.fused for optimizer in self._facts.of_kind("optimizer")):
            return False
        sources = self._project.mentioning("load_state_dict")
        calls = (call for source in sources for call in source.syntax.all(cst.Call))
        return any(called_name(call) == "load_state_dict" for call in calls)

    def _after_model(self, observation: Observation, code: str) -> Place | None:
        if "memory_format" in code and self._resumes_a_fused_optimizer():
            return self._by_hand(observation, f"{code}  {_RESUME_WARNING}")
        return models.insert_after_model(self._project, observation, code, self._device)

    def _around_forward(self, observation: Observation, code: str) -> Place | None:
        project = self._project
        callers = observation.stack if "autocast" in code else []
        for source, call in filter(None, map(project.call_at, callers)):
            if existing := forward.own_autocast(source.syntax, call):
                shown = f"turn on the script's own {code_of(existing)}"
                return Place.at(source.syntax, existing, shown, False)
        if not (observation.is_direct and (located := project.call_at(observation.stack[0]))):
            return None
        source, call = located
        code = re.sub(r'(?<!")\{device\}|\{device\}(?!")', self._device, code)
        sites = (site for observed in self._facts.of_kind("forward") for site in observed.stack[:1])
        calls = {other for _, other in filter(None, map(project.call_at, sites))}
        statement = source.syntax.statement_of(call)
        is_alone = [source.syntax.statement_of(other) for other in calls].count(statement) == 1
        shown_code = forward.put_in_context(source, call, observation, code, is_alone)
        return Place.at(source.syntax, call, shown_code) if shown_code else None

    def _in_every_call(self, function: str, name: str, value: str) -> Iterator[Place]:
        for source in self._project.mentioning(function or name):
            for call in source.syntax.all(cst.Call):
                if called_name(call) == function if function else keyword_of(call, name):
                    yield self._keywords.set(source, call, name, value)

    def _replace_calls(self, name: str, code: str) -> Iterator[Place]:
        for source in self._project.mentioning(name):
            syntax = source.syntax
            for call in (node for node in syntax.all(cst.Call) if called_name(node) == name):
                tests = [n.test for n in syntax.ancestors(call) if isinstance(n, cst.If)]
                inputs = [argument.value for argument in call.args]
                inputs += (test for test in tests if "__name__" not in code_of(test))
                # If the edit calls the same function, keep the script's name for it.
                replacement = re.sub(rf"^[\w.]*\b{re.escape(name)}(?=\()", code_of(call.func), code)
                if variable_inputs := [value for value in inputs if not is_literal(value)]:
                    yield self._keywords.set_elsewhere(
                        syntax, variable_inputs[0], str("False" not in code)
                    )
                elif source.provide_torch(replacement, call):
                    source.replace(call, replacement)
                    yield Place.at(syntax, call, replacement)

    def _at_start(self, code: str) -> Iterator[Place]:
        """Insert code after the imports, or change the script's assignment to the same target."""
        target, _, value = code.partition(" = ")
        sources = self._project.mentioning(target.rpartition(".")[2]) if value else []
        assignments = [
            (syntax, assign.value)
            for syntax in (candidate.syntax for candidate in sources)
            for assign in syntax.all(cst.Assign)
            if isinstance(name := assign.targets[0].target, cst.Attribute)
            and target.endswith(f".{name.attr.value}")
            and target in {code_of(name), *syntax.full_names(name)}
        ]
        if assignments:  # change the script's assignments, which would undo a new one
            yield from (self._keywords.change(syntax, old, value) for syntax, old in assignments)
            return
        for source in filter(None, map(self._project.source, self._project.files)):
            if last := source.last_import():
                code = snippets.fitted(code, source.syntax, last, {})
                if source.provide_torch(code, last):
                    source.insert_after(last, code)
                    line = source.syntax.end_line(last)
                    yield Place(str(source.syntax.path), line, f"after this line: {code}")
                return
