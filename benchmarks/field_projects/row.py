"""Measures one project: perfadvisor once, then the versions in turn."""

import json
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from field_projects.projects import Project
from field_projects.workspace import Run, Running, Workspace

from perfadvisor.results.timing import Patch

BEFORE, AFTER, OFFER, PICKED, BY_HAND = "before", "after", "offer", "picked", "by-hand"
#: Two runs of one command have differed by this much.
NOISE = 1.18
SLICE_SECONDS = 1.0
_PATCH, _RESULT = "changes.patch", "result.json"


@dataclass
class Row:
    project: Project
    perfadvisor_seconds: float | None = None
    #: As perfadvisor found it.
    total_steps: int | None = None
    handed_over: list[str] | None = None
    #: The command of its offer to change the batches.
    offered: list[str] | None = None
    recommended: list[str] = field(default_factory=list)
    #: The seconds that it foresaw, before and after.
    foreseen: dict[str, float | None] = field(default_factory=dict)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    #: By version, or under "perfadvisor".
    failures: dict[str, str] = field(default_factory=dict)

    def median(self, version: str) -> float | None:
        return statistics.median(self.seconds[version]) if version in self.seconds else None

    def share_of(self, rival: str) -> float | None:
        """The seconds that the result saves, as a share of what the `rival` version saves.

        The offer counts only against the version by hand, which changes the batches too.
        """
        before, theirs = self.median(BEFORE), self.median(rival)
        if not (before and theirs and theirs < before):
            return None
        ours = (AFTER, OFFER) if rival == BY_HAND else (AFTER,)
        best = min(filter(None, map(self.median, ours)), default=before)
        return (before - best) / (before - theirs)

    def is_close(self) -> bool:
        """Whether noise could put the result on the other side of the original or of by hand."""
        after = self.median(AFTER)
        others = filter(None, map(self.median, (BEFORE, BY_HAND)))
        return after is not None and any(1 / NOISE < after / other < NOISE for other in others)


class Measurement:
    def __init__(
        self, project: Project, workspace: Workspace, output: Path, prefix: Sequence[str] = ()
    ) -> None:
        """`prefix` goes in front of every command that is timed."""
        self._prefix = prefix
        self._project, self._workspace, self._output = project, workspace, output
        self.row = Row(project)

    def ask_perfadvisor(self, arguments: Sequence[str]) -> None:
        """`arguments` begin with the subcommand."""
        patch, result = self._output / _PATCH, self._output / _RESULT
        for earlier in (patch, result, *self._output.glob("*.ipynb")):
            earlier.unlink(missing_ok=True)
        files = ["--patch", str(patch), "--json", str(result)]
        command = ["perfadvisor", *arguments, *files, "--", *self._project.command]
        self._workspace.renew()
        run = self._workspace.run(command, self._output / "perfadvisor.log")
        self._say(f"perfadvisor took {run.seconds:.1f} s")
        self.row.perfadvisor_seconds = run.seconds
        if run.failure:
            self.row.failures["perfadvisor"] = run.failure
        try:
            found = json.loads(result.read_bytes())
        except (OSError, ValueError):
            self.row.failures.setdefault("perfadvisor", "wrote no result")
        else:
            self.row.total_steps = found.get("total_steps")
            self.row.recommended = found.get("recommended", [])
            self.row.foreseen = found.get("run_seconds", {})
            self.row.handed_over = found.get("optimized_command")
            offers = [offer["command"] for offer in found.get("offers", ()) if offer["speedup"]]
            self.row.offered = offers[0] if offers and self._project.changes_batches else None
            if (written := found.get("patch")) and not Patch(**written).is_usable:
                patch.unlink(missing_ok=True)
            for word in self.row.handed_over or ():
                if word.endswith(".ipynb") and word not in self._project.command:
                    shutil.copy(self._workspace.folder / word, self._output)

    def take_turns(self, versions: Sequence[str], fewest: int, most: int, is_sliced: bool) -> None:
        """Each round starts with another version, so that none always follows the same one."""
        versions = [*versions, *([OFFER] if self.row.offered else [])]
        versions = [each for each in versions if each != AFTER or self.row.handed_over]
        for number in range(max(fewest, most)):
            if not versions or (number >= fewest and not self.row.is_close()):
                break
            first = number % len(versions)
            order = [
                v for v in (*versions[first:], *versions[:first]) if v not in self.row.failures
            ]
            for together in [order] if is_sliced else [[version] for version in order]:
                self._time(together, number + 1)

    def _time(self, versions: Sequence[str], number: int) -> None:
        """Several take turns of a second, so that a machine which drifts slows them alike."""
        running: dict[str, Running] = {}
        for version in versions:
            if started := self._start(version, self._output / f"{version}-{number}.log"):
                running[version] = started
                started.pause()
        while running:
            for version, each in list(running.items()):
                if run := each.go_on(SLICE_SECONDS if len(running) > 1 else each.limit):
                    self._record(version, run)
                    del running[version]

    def _start(self, version: str, log: Path) -> Running | None:
        workspace = self._workspace if version == AFTER else self._workspace.another()
        workspace.renew()
        command = self._project.by_hand if version == BY_HAND else self._project.command
        if version == PICKED:
            command = [*self._project.run_picked, *command]
        if version in (AFTER, OFFER):
            if failure := self._apply_patch(workspace, log):
                self.row.failures[version] = failure
                return None
            handed_over = self.row.handed_over if version == AFTER else self.row.offered
            command = [self._placed(word) for word in handed_over or []]
        return workspace.start([*self._prefix, *workspace.with_notebook_runner(command)], log)

    def _record(self, version: str, run: Run) -> None:
        self._say(f"{version} {run.failure or f'took {run.seconds:.1f} s'}")
        if run.failure:
            self.row.failures[version] = run.failure
            self.row.seconds.pop(version, None)
        else:
            self.row.seconds.setdefault(version, []).append(run.seconds)

    def _apply_patch(self, workspace: Workspace, log: Path) -> str:
        patch = self._output / _PATCH
        if not patch.exists() or not patch.stat().st_size:
            return ""
        command = ["patch", "-p1", "--batch", "--forward", "--fuzz=0", "--input", str(patch)]
        return workspace.run(command, log).failure and "has a patch that does not apply"

    def _placed(self, word: str) -> str:
        """An edited notebook is put beside its original, where it finds its data."""
        edited = self._output / Path(word).name
        if not word.endswith(".ipynb") or not edited.is_file():
            return word
        shutil.copy(edited, self._workspace.folder)
        return edited.name

    def _say(self, text: str) -> None:
        print(f"{self._project.name}: {text}", file=sys.stderr, flush=True)
