"""The ways to keep an optimization without perfadvisor, the one that a maintainer prefers first."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from perfadvisor.protocol import Option, Status
from perfadvisor.results.cards import Card, with_tried
from perfadvisor.results.races import Advice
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
class Way:
    card: Card
    kind: Literal["options", "framework", "code"]
    settings: Sequence[Setting] = ()
    #: Options that are set too, unless the command or another way sets them.
    companions: Sequence[Setting] = ()
    framework_edit: FrameworkEdit | None = None

    def edits_at(self, place: str) -> bool:
        return self.kind == "code" and any(edit.at == place for edit in self.card.patch)


def _as_measured(card: Card) -> Card:
    """A card speaks of bf16, also if fp16 was chosen. Loss scaling is no mechanical edit."""
    if not (card.computes_in == "bf16" and card.choice == "fp16"):
        return card

    def renamed(text: str) -> str:
        return text.replace("bf16-", "16-").replace("bf16", "fp16").replace("bfloat", "float")

    frameworks = {name: renamed(code) for name, code in card.framework_options.items()}
    options = list(map(renamed, card.own_options))
    changes = {"own_options": options, "framework_options": frameworks, "edit": _FP16_BY_HAND}
    return card.model_copy(update={**changes, "patch": []})


@dataclass
class Plan:
    """Some ways, taken together."""

    status: Status
    command: list[str]
    ways: list[Way] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Only here, since LibCST takes most of a second to import.
        from perfadvisor.script.editing.editor import Editor

        self.editor = Editor(self.status)
        for way in self.ways:
            self.advice += self._take(way)
        for way in self.ways:
            for setting in way.companions:
                if not setting.is_given_in(self.command):
                    self.advice += self._set(way.card, setting)

    def _set(self, card: Card, setting: Setting) -> list[Advice]:
        before, self.command = self.command, setting.put_into(self.command)
        advice = Advice(optimization=card.name, code=setting.advice, in_command=True)
        return [advice] if self.command != before else []

    def _take(self, way: Way) -> list[Advice]:
        card = way.card
        if card.is_tried:
            self.command = with_tried(self.command, [card])
            settings = map("=".join, card.variables.items())
            what = (
                f"{'pass' if card.arguments else 'set'} {shlex.join([*card.arguments, *settings])}"
            )
            return [Advice(optimization=card.name, code=what, in_command=True)]
        if way.kind == "code":
            return self.editor.edit(card, card.patch)
        found = [each for setting in way.settings for each in self._set(card, setting)]
        if edit := way.framework_edit:
            edits = filter(None, (each.framework_edit for each in self.ways))
            others = {name for e in edits if e.framework is edit.framework for name in e.keywords}
            found += self.editor.configure(card, edit, others)
        # No option covers the script's own copies to the device.
        copies = self.editor.edit(card, [each for each in card.patch if each.at == "copy"])
        return found + [each for each in copies if each.in_patch]


def _as_options(card: Card, edit: FrameworkEdit, options: Sequence[Option]) -> Iterator[Way]:
    """For a framework whose call is made by a library, from the command line or a config."""
    keywords = [(name, as_typed(code) or "") for name, code in edit.keywords.items()]
    companions = [(name, as_typed(code) or "true") for name, code in edit.companions.items()]
    if all(value for _, value in keywords):
        names = [*edit.keywords, *edit.companions]
        for known in (own_options.keys_for(edit.framework.classes, names, options), options):
            also = [each for pair in companions for each in settings_for([pair], known)]
            yield Way(card, "options", settings_for(keywords, known), also)


def _option_ways(
    card: Card, edits: Sequence[FrameworkEdit], plans: Sequence[Plan], options: Sequence[Option]
) -> Iterator[Way]:
    for name, code in (pair for plan in plans for pair in plan.editor.outside):
        if name and (value := as_typed(code)):
            yield Way(card, "options", settings_for([(name, value)], options))
    for edit in edits:
        yield from () if edit.is_in_the_script else _as_options(card, edit, options)
    for wanted in map(card.filled, card.own_options):
        pairs = [pair.partition("=")[::2] for pair in wanted.split()]
        yield Way(card, "options", settings_for(pairs, options))


def _is_mechanical(plan: Plan) -> bool:
    """A framework's options work only together. Code may reach one loader and not another."""
    made = [each.in_patch for each in plan.advice]
    return any(made) and (all(made) or plan.ways[0].kind == "code")


def ways_of(status: Status, command: Sequence[str], card: Card) -> tuple[list[Way], list[Advice]]:
    """The mechanical ones; and what to do by hand if there is none."""
    assert status.script is not None
    if card.is_tried:
        return [Way(card, "options")], []
    card = _as_measured(card)
    edits = framework_edits(status, card)
    in_files = [Way(card, "framework", framework_edit=e) for e in edits if e.is_in_the_script]
    plans = [Plan(status, list(command), [way]) for way in (*in_files, Way(card, "code"))]

    options = own_options.known_options(status.script.options, command)
    by_option: dict[str, Way] = {}
    for way in _option_ways(card, edits, plans, options):
        if any(setting.put_into(command) != list(command) for setting in way.settings):
            key = " ".join(setting.advice for setting in way.settings)
            if key not in by_option or way.companions:
                by_option[key] = way

    words = [*plugins_own_code(status, card).values(), *map(str, edits), card.edit]
    general = Advice(optimization=card.name, code=words[0] or "its plugin names no edit")
    by_hand = [each.model_copy(update={"in_patch": False}) for each in plans[0].advice]
    if edits and not in_files:  # the framework's option, and not a line that only starts it
        by_hand = []
    mechanical = [plan.ways[0] for plan in plans if _is_mechanical(plan)]
    return [*by_option.values(), *mechanical], by_hand or [general]


def with_cautions(advice: Sequence[Advice], cards: Sequence[Card]) -> list[Advice]:
    """In the order of `cards`."""
    found: list[Advice] = []
    for card in cards:
        if own := [each for each in advice if each.optimization == card.name]:
            own[-1].caution = card.hurts or None
        found += own
    return found


def advise(
    status: Status, cards: Sequence[Card], command: Sequence[str] = ()
) -> tuple[list[Advice], "Editor"]:
    """Each card's first way, which has not been run."""
    every = [ways_of(status, command, card) for card in cards]
    plan = Plan(status, list(command), [ways[0] for ways, _ in every if ways])
    by_hand = [each for ways, advice in every if not ways for each in advice]
    return with_cautions([*plan.advice, *by_hand], cards), plan.editor
