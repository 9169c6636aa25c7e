import io
import json
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, make_rounds, perfadvisor, result_of, squeezed
from rich.console import Console

from perfadvisor.errors import BadInput
from perfadvisor.report import printing, terminal
from perfadvisor.results import store
from perfadvisor.results.base import Interval
from perfadvisor.results.timing import LadderResult, Rung, RunResult


def ladder(nhwc_ms=50.0, name="nhwc", **environment):
    speedup = Interval(value=100 / nhwc_ms, low=98 / nhwc_ms, high=102 / nhwc_ms)
    rounds = make_rounds([[(100 * drift, nhwc_ms * drift)] for drift in (0.99, 1, 1.01)])
    figures = {
        "peak_memory_bytes": 2**34,
        "phases_ms": {"data": 1.5},
    }
    rungs = [
        Rung(name="baseline", verdict="baseline", kept=True, step_ms=100, **figures),
        Rung(
            name=name,
            verdict="faster",
            kept=True,
            step_ms=nhwc_ms,
            speedup=speedup,
            rounds=rounds,
            samples_per_second=617280 / nhwc_ms,
            **figures,
        ),
        Rung(name="cudnn_benchmark", verdict="changes_results", reason="why"),
    ]
    return LadderResult(
        environment=ENVIRONMENT.model_copy(update=environment),
        settings={"model": "convnet"},
        rungs=rungs,
        complete=True,
        total=speedup,
        total_verdict="faster",
        recommended=[name],
        command=f"perfadvisor run --opt {name}",
    )


def saved(name, result):
    Path(name).write_text(result.to_json())
    return name


def test_the_table_fits_80_columns_and_names_stay_text():
    console = Console(file=io.StringIO(), width=80)
    terminal.show(printing.lines(ladder(name="[/bold]:smile:")), console)
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    shown = list(map(squeezed, lines))
    assert "[/bold]:smile: 12,346 50.0 2.00× 1.96–2.04 2.00× █████ 16.0 faster" in shown
    assert "cudnn_benchmark changes_results" in shown
    assert shown[-1] == "perfadvisor run --opt [/bold]:smile:"


def test_compare_shows_each_rung_the_environment_and_the_drift():
    files = saved("a.json", ladder()), saved("b.json", ladder(60, torch="2.11.0"))
    result, done = result_of("compare", *files)
    assert (result["verdict"], result["decided_by"]) == ("slower", "nhwc")
    assert result["speedup"]["value"] == pytest.approx(50 / 60)
    assert "torch 2.14.1 2.11.0" in squeezed(done.stdout) and "different times" in done.stdout


@pytest.mark.parametrize(
    ("ms", "limit", "code"), [(60, "10", 1), (60, "25%", 0), (40, "0", 0), (50.5, "0.5", 0)]
)
def test_the_gate_fails_only_a_proven_slowdown_over_its_limit(ms, limit, code):
    files = saved("a.json", ladder()), saved("b.json", ladder(ms))
    done = perfadvisor("compare", *files, "--fail-if-slower", limit, code=code)
    assert ("nhwc is 20.0% slower" in done.stderr) == bool(code)


def test_a_loss_that_is_not_finite_is_stored_as_null():
    figures = {"step_ms": 1, "samples_per_second": 1, "peak_memory_bytes": 1, "parameters": 1}
    run = RunResult(
        environment=ENVIRONMENT, settings={}, warm_up_losses=[], losses=[float("nan")], **figures
    )
    assert store.read_result(Path(saved("run.json", run))).losses == [None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_again_on_windows_is_the_same(encoding):
    result = ladder()
    Path("a.json").write_text(result.to_json(), encoding, newline="\r\n")
    assert store.read_result(Path("a.json")) == result


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        (ladder().to_json()[:200], "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "no schema"),
        (json.dumps({"schema": 2}), "a.json has schema 2, from a newer perfadvisor"),
        (
            ladder().to_json().replace('"step_ms": 50.0', '"step_ms": 0'),
            "damaged at rungs.1.step_ms",
        ),
    ],
    ids=range(6),
)
def test_a_bad_result_is_refused_by_name(content, message):
    Path("a.json").write_text(content)
    with pytest.raises(BadInput, match=message):
        store.read_result(Path("a.json"))


def test_a_smaller_batch_is_no_speedup_and_a_broken_rung_fails_the_gate():
    halved, broken = ladder(25), ladder()
    halved.rungs[1].samples_per_second /= 2
    assert (
        result_of("compare", saved("a.json", ladder()), saved("b.json", halved))[0]["verdict"]
        == "no_change"
    )
    broken.rungs[1] = Rung(name="nhwc", verdict="failed")
    done = perfadvisor("compare", "a.json", saved("b.json", broken), "--fail-if-slower", 5, code=1)
    assert "nhwc is now failed" in done.stderr
