"""The ways to keep an optimization without perfadvisor, the one that a maintainer prefers first."""

import ast
import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from perfadvisor.protocol import Status
from perfadvisor.results.cards import Card, with_tried
from perfadvisor.results.races import Advice
from perfadvisor.script.editing import own_options
from perfadvisor.script.editing.editor import Editor, as_typed
from perfadvisor.script.editing.own_options import Setting

#: Without it, the Hugging Face Trainer refuses 16 bits where there is no GPU.
_ON_A_CPU = {"use_cpu": "not torch.cuda.is_available()"}
_FP16_BY_HAND = (
    "with torch.autocast(device.type, dtype=torch.float16), and a torch.amp.GradScaler; "
    "call its unscale_ before you clip"
)


@dataclass(frozen=True)
class Way:
    card: Card
    kind: Literal["options", "trainer", "code"]
    settings: Sequence[Setting] = ()

    @property
    def adds_a_context(self) -> bool:
        return self.kind == "code" and any(edit.at == "forward" for edit in self.card.patch)


def _as_measured(card: Card) -> Card:
    """A card speaks of bf16, also if fp16 was chosen. Loss scaling is no mechanical edit."""
    if not (card.computes_in == "bf16" and card.choice == "fp16"):
        return card

    def renamed(text: str) -> str:
        return text.replace("bf16-", "16-").replace("bf16", "fp16").replace("bfloat", "float")

    trainers = {name: renamed(code) for name, code in card.framework_options.items()}
    options = list(map(renamed, card.own_options))
    changes = {"own_options": options, "framework_options": trainers, "edit": _FP16_BY_HAND}
    return card.model_copy(update={**changes, "patch": []})


def _trainers_code(status: Status, card: Card) -> str:
    assert status.script is not None
    code = card.framework_options.get(status.script.framework or "", "")
    return card.filled(code).replace("{device}", status.device)


def _trainers_call(status: Status, card: Card) -> tuple[str, dict[str, str]]:
    """Its class and its keywords. A card's option need not be such a call."""
    code = _trainers_code(status, card)
    with contextlib.suppress(SyntaxError):
        call = ast.parse(code, mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            values = {
                k.arg or "": ast.get_source_segment(code, k.value) or "" for k in call.keywords
            }
            is_refused = call.func.id == "TrainingArguments" and status.device == "cpu"
            return call.func.id, values | (_ON_A_CPU if is_refused and card.computes_in else {})
    return "", {}


@dataclass
class Plan:
    """Some ways, taken together."""

    status: Status
    command: list[str]
    ways: list[Way] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.editor = Editor(self.status)
        for way in self.ways:
            self.advice += self._take(way)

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
        found = []
        if way.kind == "trainer":
            owner, values = _trainers_call(self.status, card)
            had_tf32 = self.status.precision == "tf32" or any(
                w.card.name == "tf32" for w in self.ways
            )
            compiles = any(name.startswith("torch_compile") for name in values)
            if compiles and self.status.device == "cuda" and not had_tf32:
                values["tf32"] = "False"  # or that option would turn it on too
            found = self.editor.set_trainers_options(card, owner, values)
        for setting in way.settings:
            self.command = setting.put_into(self.command)
            found.append(Advice(optimization=card.name, code=setting.advice, in_command=True))
        # No option covers the script's own copies to the device.
        return found + self.editor.edit(card, [edit for edit in card.patch if edit.at == "copy"])


def ways_of(status: Status, command: Sequence[str], card: Card) -> tuple[list[Way], list[Advice]]:
    """The mechanical ones; and what to do by hand if there is none."""
    assert status.script is not None
    if card.is_tried:
        return [Way(card, "options")], []
    card = _as_measured(card)
    owner, values = _trainers_call(status, card)
    in_files = [*([Way(card, "trainer")] if owner else []), Way(card, "code")]
    plans = [Plan(status, list(command), [way]) for way in in_files]

    options = own_options.known_options(status.script.options, command)
    typed = {name: "true" if name in _ON_A_CPU else as_typed(v) for name, v in values.items()}
    wanted = [name for plan in plans for name in plan.editor.variables]
    wanted += [" ".join(map("=".join, typed.items())), *map(card.filled, card.own_options)]
    found = [own_options.settings_for(each, options) for each in wanted]
    found.append(own_options.added_keys(owner, typed, options))
    by_option: dict[str, Way] = {}
    for settings in filter(None, found):
        way = Way(card, "options", settings)
        if Plan(status, list(command), [way]).command != list(command):
            by_option.setdefault(" ".join(setting.advice for setting in settings), way)

    mechanical = [plan.ways[0] for plan in plans if any(each.in_patch for each in plan.advice)]
    general = Advice(
        optimization=card.name,
        code=_trainers_code(status, card) or card.edit or "its plugin names no edit",
    )
    by_hand = [each.model_copy(update={"in_patch": False}) for each in plans[0].advice]
    return [*by_option.values(), *mechanical], by_hand or [general]


def with_cautions(advice: Sequence[Advice], cards: Sequence[Card]) -> list[Advice]:
    """In the order of `cards`."""
    found: list[Advice] = []
    for card in cards:
        found += (each for each in advice if each.optimization == card.name)
        found[-1].caution = card.hurts or None
    return found


def advise(
    status: Status, cards: Sequence[Card], command: Sequence[str] = ()
) -> tuple[list[Advice], Editor]:
    """Each card's first way, which has not been run."""
    every = [ways_of(status, command, card) for card in cards]
    plan = Plan(status, list(command), [ways[0] for ways, _ in every if ways])
    by_hand = [each for ways, advice in every if not ways for each in advice]
    return with_cautions([*plan.advice, *by_hand], cards), plan.editor
