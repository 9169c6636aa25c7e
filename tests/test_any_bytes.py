"""Whatever a parser is given, it ends soon and small, with a result or one message."""

import gzip
import json
import signal
import tracemalloc
from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from traces import Trace, advise

from perfadvisor.errors import BadInput
from perfadvisor.results.store import read_result
from perfadvisor.workload.request import WorkloadOptions

#: Caps that only a runaway meets: of the CPU's own time, so that a busy machine does not.
MOST_SECONDS, MOST_BYTES = 20, 128 * 2**20
TRACE = Trace().steps(backward=lambda trace: trace.kernels(count=2), count=3).text().encode()
CONFIG = b"""version: 1
base: &base {model: convnet, lr: 5e-2, opt: [amp, nhwc], checkpoint_every: 1e4}
default:
  <<: *base
  lr_milestones: [[0, 0.1], [5, 1]]  # a comment
  target_accuracy: 35%
  plugins: {mine: {skip: 2}}
"""
RESULTS = sorted((ROOT / "tests/released/8ec4526/results").glob("*.json"))
MARKS = b"""" \\ { } [ ] , : - & * ! # % ? | > <<: &a *a !!binary \\u \\ud800 null true -1 0 1e999
    nan inf 1.2.3e4 99999999999999999999999 \xff \xef\xbb\xbf \0""".split()
MARKS += [b"\n", b"\t", b" "]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@st.composite
def damaged(draw, clean):
    """Bytes put in, cut out and repeated."""
    content = bytearray(clean)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(content)))
        piece = draw(st.sampled_from(MARKS) | st.binary(max_size=4))
        end = start + draw(st.sampled_from([0, 0, 1, 3, 40, len(content)]))
        content[start:end] = piece * draw(st.sampled_from([1, 1, 1, 2, 3000]))
    return bytes(content)


@st.composite
def with_another_value(draw, clean):
    """Whole JSON, which gets past the syntax."""
    holder, key = (top := [json.loads(clean)]), 0
    while holder[key] and isinstance(holder[key], dict | list) and draw(st.integers(0, 9)):
        holder = holder[key]
        key = draw(
            st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder))))
        )
    holder[key] = draw(VALUES)
    return json.dumps(top[0]).encode()


def ends_well(read, name, content):
    Path(name).write_bytes(content)
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it runs away"))
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    tracemalloc.start()
    try:
        read(name)
    except BadInput as error:
        assert 10 < len(str(error)) < 2000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop(), signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert peak < MOST_BYTES


@settings(max_examples=120)
@given(
    st.binary()
    | damaged(TRACE)
    | damaged(TRACE).map(gzip.compress)
    | damaged(gzip.compress(TRACE, mtime=0))
    | with_another_value(TRACE)
)
def test_a_trace(content):
    ends_well(lambda name: advise(name).to_json(), "trace.json", content)


@settings(max_examples=120)
@given(st.binary() | damaged(CONFIG))
def test_a_config(content):
    ends_well(lambda name: WorkloadOptions(config_file=name).read(), "config.yaml", content)


@settings(max_examples=120)
@given(st.data())
def test_a_result(data):
    clean = data.draw(st.sampled_from(RESULTS)).read_bytes()
    content = data.draw(st.binary() | damaged(clean) | with_another_value(clean))
    ends_well(lambda name: read_result(Path(name)).to_json(), "result.json", content)
