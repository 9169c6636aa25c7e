"""`perfadvisor search`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from perfadvisor.commands._climb import Asked, Climb
from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._setup import plugin_flags, validate
from perfadvisor.files import write_atomically
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results.cards import Card, with_tried
from perfadvisor.results.races import SearchResult
from perfadvisor.workload.config import SWITCHES
from perfadvisor.workload.request import CONFIG_VERSION


def _write_winner(job: Job, winners: Sequence[Card], paths: Sequence[Path]) -> None:
    """With the settings that were given, so that it is the training that was measured."""
    config = job.config
    given = config.model_dump(mode="json", include=config.model_fields_set - {*SWITCHES, "plugins"})
    for key in ("data", "data_path"):
        if given.get(key) and Path(given[key]).is_dir():
            given[key] = str(Path(given[key]).resolve())
    labels = [card.label for card in winners if not card.is_tried]
    stored = {"version": CONFIG_VERSION, **given, "opt": labels}
    if own := {card.name: card.settings for card in winners if card.settings}:
        stored["plugins"] = own
    for path in paths:
        write_atomically(path, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))


def search(job: Job, out: Path | None) -> None:
    job.opt = ["all"] if job.opt is None else job.opt
    asked = Asked.of(job, "search")
    validate(job, out)
    join(job, "search")
    folder = ResultFolder.create("search", job.outputs)
    with Climb(job, asked, folder, is_search=True) as climb:
        winners = climb.run()
        result = climb.result
        assert isinstance(result, SearchResult)
        paths = [folder.path / "winner.yaml", *filter(None, [out])]
        _write_winner(job, winners, paths)
        result.config_file = str(paths[-1])
        if winners:
            words = ["perfadvisor", "run", "--config-file", str(paths[-1]), *plugin_flags(winners)]
            command = with_tried(job.command, winners)
            result.command = shlex.join([*words, "--", *command] if command else words)
        folder.save(result)
