"""Lists the ways to keep an optimization without perfadvisor, in the order a maintainer prefers."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from perfadvisor.protocol import Option, Status
from perfadvisor.results.plugin_info import PluginInfo, with_tried
from perfadvisor.results.timing import Advice
from perfadvisor.script.editing import own_options
from perfadvisor.script.editing.frameworks import FrameworkEdit, framework_edits, plugins_own_code
from perfadvisor.script.editing.own_options import Setting, as_typed, settings_for

if TYPE_CHECKING:
    from perfadvisor.script.editing.editor import Editor

_FP16_BY_HAND = (
    "with torch.autocast(device.type, dtype=torch.float16), and a torch.amp.GradScaler; "
    "call its unscale_ before you clip"
)


@dataclass(frozen=True)
class EditMethod:
    plugin: PluginInfo
    kind: Literal["options", "framework", "code"]
    settings: Sequence[Setting] = ()
    #: Options that are set too, unless the command or another method sets them.
    companions: Sequence[Setting] = ()
    framework_edit: FrameworkEdit | None = None

    @property
    def is_our_code(self) -> bool:
        """Whether it only inserts code, and sets no option that may do more than its name says."""
        edit = self.framework_edit
        return self.kind == "code" or bool(edit and not edit.keywords)

    def edits_at(self, place: str) -> bool:
        return self.kind == "code" and any(edit.at == place for edit in self.plugin.patch)


def _as_measured(plugin: PluginInfo) -> PluginInfo:
    """Rewrite the plugin's metadata for fp16 if that was chosen, since it describes bf16.

    The automatic edit is dropped, because loss scaling must be added by hand.
    """
    if not (plugin.computes_in == "bf16" and plugin.choice == "fp16"):
        return plugin

    def renamed(text: str) -> str:
        return text.replace("bf16-", "16-").replace("bf16", "fp16").replace("bfloat", "float")

    frameworks = {name: renamed(code) for name, code in plugin.framework_options.items()}
    options = list(map(renamed, plugin.own_options))
    changes = {"own_options": options, "framework_options": frameworks, "edit": _FP16_BY_HAND}
    return plugin.changed(**changes, patch=())


@dataclass
class EditPlan:
    """Several edit methods applied together, with the resulting command and advice."""

    status: Status
    command: list[str]
    methods: list[EditMethod] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    def __post_init__(self) -> None:
        # This import is deferred, since LibCST takes most of a second to load.
        from perfadvisor.script.editing.editor import Editor

        self.editor = Editor(self.status)
        for method in self.methods:
            self.advice += self._apply(method)
        for method in self.methods:
            for setting in method.companions:
                if not setting.is_given_in(self.command):
                    self.advice += self._set(method.plugin, setting)

    def _set(self, plugin: PluginInfo, setting: Setting) -> list[Advice]:
        before, self.command = self.command, setting.put_into(self.command)
        advice = Advice(optimization=plugin.name, code=setting.advice, in_command=True)
        return [advice] if self.command != before else []

    def _apply(self, method: EditMethod) -> list[Advice]:
        plugin = method.plugin
        if plugin.is_tried:
            self.command = with_tried(self.command, [plugin])
            settings = map("=".join, plugin.variables.items())
            words = shlex.join([*plugin.arguments, *settings])
            what = f"pass {words}" if plugin.arguments else f"set {words}"
            return [Advice(optimization=plugin.name, code=what, in_command=True)]
        if method.kind == "code":
            return self.editor.edit(plugin, plugin.patch)
        advice = [item for setting in method.settings for item in self._set(plugin, setting)]
        if edit := method.framework_edit:
            edits = filter(None, (other.framework_edit for other in self.methods))
            others = {name for e in edits if e.framework is edit.framework for name in e.keywords}
            advice += self.editor.configure(plugin, edit, others)
        # No option covers the script's own copies to the device.
        copies = self.editor.edit(
            plugin, [change for change in plugin.patch if change.at == "copy"]
        )
        return advice + [item for item in copies if item.in_patch]


def _as_options(
    plugin: PluginInfo, edit: FrameworkEdit, options: Sequence[Option]
) -> Iterator[EditMethod]:
    """Yield methods for a framework that a library builds from the command line or a config."""
    keywords = [(name, as_typed(code) or "") for name, code in edit.keywords.items()]
    companions = [(name, as_typed(code) or "true") for name, code in edit.companions.items()]
    if all(value for _, value in keywords):
        names = [*edit.keywords, *edit.companions]
        for known in (own_options.keys_for(edit.framework.classes, names, options), options):
            extra_settings = [
                setting for pair in companions for setting in settings_for([pair], known)
            ]
            yield EditMethod(plugin, "options", settings_for(keywords, known), extra_settings)


def _option_methods(
    plugin: PluginInfo,
    edits: Sequence[FrameworkEdit],
    plans: Sequence[EditPlan],
    options: Sequence[Option],
) -> Iterator[EditMethod]:
    for name, code in (pair for plan in plans for pair in plan.editor.outside):
        if name and (value := as_typed(code)):
            yield EditMethod(plugin, "options", settings_for([(name, value)], options))
    for edit in edits:
        yield from () if edit.is_in_the_script else _as_options(plugin, edit, options)
    for wanted in map(plugin.filled, plugin.own_options):
        pairs = [pair.partition("=")[::2] for pair in wanted.split()]
        yield EditMethod(plugin, "options", settings_for(pairs, options))


def _is_automatic(plan: EditPlan) -> bool:
    """Whether the plan's edits could be made automatically.

    A framework's options work only together, so all must be made. A code edit is useful even if it
    reaches one loader and not another.
    """
    made = [advice.in_patch for advice in plan.advice]
    return any(made) and (all(made) or plan.methods[0].kind == "code")


def methods_for(
    status: Status, command: Sequence[str], plugin: PluginInfo
) -> tuple[list[EditMethod], list[Advice]]:
    """Return a plugin's automatic edit methods, and the advice for editing by hand instead."""
    assert status.script is not None
    if plugin.is_tried:
        return [EditMethod(plugin, "options")], []
    plugin = _as_measured(plugin)
    edits = framework_edits(status, plugin)
    in_files = [
        EditMethod(plugin, "framework", framework_edit=e) for e in edits if e.is_in_the_script
    ]
    plans = [
        EditPlan(status, list(command), [method])
        for method in (*in_files, EditMethod(plugin, "code"))
    ]

    options = own_options.known_options(status.script.options, command)
    by_option: dict[str, EditMethod] = {}
    for method in _option_methods(plugin, edits, plans, options):
        # An option that takes a list of keywords would lose those that the user gave.
        if any(
            "=" in setting.value and setting.is_given_in(command) for setting in method.settings
        ):
            continue
        if any(setting.put_into(command) != list(command) for setting in method.settings):
            key = " ".join(setting.advice for setting in method.settings)
            if key not in by_option or method.companions:
                by_option[key] = method

    words = [*plugins_own_code(status, plugin).values(), *map(str, edits), plugin.recipe]
    general = Advice(optimization=plugin.name, code=words[0] or "its plugin names no edit")
    by_hand = [advice.model_copy(update={"in_patch": False}) for advice in plans[0].advice]
    if edits and not in_files:  # advise the framework's option, not a line that only starts it
        by_hand = []
    mechanical = [plan.methods[0] for plan in plans if _is_automatic(plan)]
    return [*by_option.values(), *mechanical], by_hand or [general]


def with_cautions(advice: Sequence[Advice], plugins: Sequence[PluginInfo]) -> list[Advice]:
    """Sort the advice in the order of `plugins`, and add each plugin's caution to its last item."""
    ordered: list[Advice] = []
    for plugin in plugins:
        if items := [item for item in advice if item.optimization == plugin.name]:
            items[-1].caution = plugin.hurts or None
        ordered += items
    return ordered


def advise(
    status: Status, plugins: Sequence[PluginInfo], command: Sequence[str] = ()
) -> tuple[list[Advice], "Editor"]:
    """Return advice from each plugin's preferred method, without running it, and the editor."""
    per_plugin = [methods_for(status, command, plugin) for plugin in plugins]
    plan = EditPlan(status, list(command), [methods[0] for methods, _ in per_plugin if methods])
    by_hand = [item for methods, advice in per_plugin if not methods for item in advice]
    return with_cautions([*plan.advice, *by_hand], plugins), plan.editor
