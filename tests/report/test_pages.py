import json
import shutil
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, make_rounds, perfadvisor
from markdown_it import MarkdownIt
from traces import Trace, advise

from perfadvisor.report.formats import to_html, to_markdown
from perfadvisor.report.optimize_page import answer
from perfadvisor.report.pages import build_page
from perfadvisor.results.base import Interval
from perfadvisor.results.optimize import BeforeAndAfter, OptimizeResult
from perfadvisor.results.timing import Advice, LadderResult, Rung
from perfadvisor.results.training import Epoch, ScaleResult, Scaling, TrainResult

CHROMIUM = shutil.which("chromium")
NAMES = ["<script>boom()</script>", "[/bold] $x^$ a|b *c* `d`"]
GAIN = Interval(value=1.5, low=1.4, high=1.6)


def results():
    phases = {"data": 2, "forward": 3, "backward": 5}
    common = {"environment": ENVIRONMENT, "settings": {}, "header": {"Data": NAMES[0]}}
    common |= {"invocation": f"perfadvisor ladder --opt '{NAMES[1]}```'"}
    timed = {"speedup": GAIN, "rounds": make_rounds([[(15, 10), (16, 10)]] * 3), "kept": True}
    rungs = [Rung(name=n, verdict="faster", step_ms=10, phases_ms=phases, **timed) for n in NAMES]
    yield LadderResult(
        rungs=[Rung(name="baseline", verdict="baseline", step_ms=15, phases_ms=phases), *rungs],
        **{"complete": True, "total": GAIN, "total_verdict": "faster", "recommended": NAMES},
        edits=[Advice(optimization=NAMES[0], code=NAMES[1], file="train.py", line=3)],
        **common,
    )
    trace = Trace().steps(lambda t: (t.host("data", 9000), *map(t.kernels, NAMES)))
    yield advise(trace.save()).model_copy(update={"header": common["header"]})
    ones = dict.fromkeys(Epoch.model_fields, 1)
    epochs = [Epoch(**ones | {"epoch": n, "valid_top1": n / 9}) for n in (1, 2, 3)]
    unknown = dict.fromkeys(
        n for n, field in TrainResult.model_fields.items() if field.is_required()
    )
    done = {"complete": True, "weights_sha256": "0", "best_models": [], "epochs": epochs}
    counts = dict.fromkeys(("steps", "steps_per_epoch", "parameters", "seconds"), 3)
    yield TrainResult(**unknown | done | counts | common)
    rows = [
        Scaling(
            kind=kind, ranks=n, batch_size=8, is_scaling_result=True, speedup=GAIN, efficiency=GAIN
        )
        for kind in ("weak", "strong")
        for n in (1, 2)
    ]
    yield ScaleResult(rows=rows, **common)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_each_page_works_in_a_browser_light_and_dark_wide_and_narrow():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        for result in results():
            (path := Path(f"{result.kind}.html").resolve()).write_text(to_html(build_page(result)))
            page.goto(path.as_uri())
            assert requests.pop() == path.as_uri() and not requests
            assert NAMES[0] in page.inner_text("body") and not page.locator("script").count()
            inks = set()
            for scheme, width in (("light", 1200), ("dark", 360)):
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.locator("h1").bounding_box()["y"] < 100
                label = page.locator(".chart:visible text").first
                assert label.bounding_box()["height"] >= 10
                inks.add(label.evaluate("text => getComputedStyle(text).fill"))
            assert len(inks) == 2
            if result.kind == "ladder":
                assert set(NAMES) <= set(page.locator(".chart text").all_text_contents())
        assert not complaints


def test_names_stay_text_in_markdown():
    for result in list(results())[:2]:
        tokens = MarkdownIt("commonmark").enable("table").parse(to_markdown(build_page(result)))
        inline = [child for token in tokens for child in token.children or ()]
        assert {each.type for each in inline} <= {"text", "strong_open", "strong_close"}
        assert set(NAMES) <= {each.content for each in inline}
        assert any(token.type == "table_open" for token in tokens)


def test_report_shows_every_kind_again_and_never_overwrites_its_input():
    for result in results():
        Path("r.json").write_text(result.to_json())
        assert NAMES[0] in perfadvisor("report", "r.json").stdout
    perfadvisor("report", "r.json", "--markdown", "r.md")
    assert "Efficiency at 2 ranks" in Path("r.md").read_text()
    assert "would overwrite" in perfadvisor("report", "r.json", "--html", "r.json", code=2).stderr
    assert json.loads(Path("r.json").read_text())["kind"] == "scale"


@pytest.mark.parametrize(
    ("before", "said"),
    [(3 * 2**30, "3.00 GiB → 1.50 GiB."), (None, "1.50 GiB. The original runs out of memory.")],
)
def test_the_answer_on_memory_gives_the_original_peak_or_says_that_it_ran_out(before, said):
    result = OptimizeResult.model_construct(
        recommended=["micro_batches"],
        memory_limit_bytes=2 * 2**30,
        peak_memory_bytes=BeforeAndAfter(before=before, after=3 * 2**29),
    )
    assert answer(result) == f"It fits in 2.00 GiB: peak memory {said}"
