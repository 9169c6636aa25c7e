import contextlib
import gzip
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from traces import HALF_PRODUCT, Trace, advise

from perfadvisor.advisor import kineto
from perfadvisor.errors import BadInput

TRACE = Trace().steps()
CLEAN = TRACE.text(traceName="x", deviceProperties=[{"id": 0}, {"id": 1}]).encode()
NAME = HALF_PRODUCT.encode()


def read(content, name="trace.json"):
    Path(name).write_bytes(content)
    return advise(name)


@pytest.mark.parametrize("block", [2**20, 2000])
@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        gzip.compress(CLEAN),
        CLEAN.decode().encode("utf-16"),
        gzip.compress(CLEAN.decode().encode("utf-16-be")),
        json.dumps(TRACE.events[::-1], separators=(",", ":")).encode(),
        CLEAN.replace(b'"kernel"', b'"Kernel"').replace(b'"cuda_runtime"', b'"Runtime"'),
        CLEAN.replace(NAME, NAME + b'},{\\"ph\\": [1]'),
        CLEAN.replace(NAME, NAME + b"\x01\x1b\n\xff\xfe"),
        CLEAN.replace(NAME, NAME + b' of "this", C:\\Users\\x\\'[:-1] + b"y"),
        CLEAN.replace(b'"traceName": "x"', b'"traceName": ".\\log\\x.json"'),
        CLEAN.replace(b'"correlation"', b'"memory bandwidth (GB/s)": inf, "correlation"'),
        CLEAN.replace(b'"correlation"', b'"Process Group Description": , "correlation"'),
        CLEAN.replace(
            b'"correlation"', b'"Concrete Inputs": ["", ""ab,c->"", "[1]"], "correlation"'
        ),
        CLEAN.replace(NAME, NAME + rb"[{\"a\": \"x\"}, {\"b\": 1}]" * 9).replace(
            b'"ph": "X"', b'"x": 0, "ph": "X"'
        ),
        CLEAN.replace(b'"correlation"', b'"in": [' + b'{"a": 1}, ' * 30 + b'{}], "correlation"'),
        CLEAN.replace(b"}\n ],", b"},\n ],", 1),
    ],
    ids=range(16),
)
def test_every_spelling_gives_the_same_figures(monkeypatch, content, block):
    expected = read(CLEAN)
    assert content != CLEAN
    monkeypatch.setattr(kineto, "BLOCK_BYTES", block)
    result = read(content)
    assert (result.gpu, result.step_ms, result.gpu.kernels) == (expected.gpu, expected.step_ms, 80)


def database(*statements):
    with contextlib.closing(sqlite3.connect(":memory:")) as made:
        made.executescript(";".join(statements))
        return made.serialize()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (CLEAN[: len(CLEAN) // 2], "is cut off"),
        (gzip.compress(CLEAN)[:-300], "is cut off"),
        (b"epoch,loss\n1,2.3\n", "is not a trace"),
        (b'{"lr": 0.1}', "has no traceEvents"),
        (b"[1, 2]", "is not a trace"),
        (b"t.json".ljust(257, b"\0") + b"ustar" + CLEAN, "Unpack it"),
        (b'{"traceEvents": []}', "has no operator, range or GPU event"),
        (CLEAN.replace(b'"pid": 0', b'"pid": @', 1), f"near byte {CLEAN.index(b'pid') + 6}"),
        (b'[{"other": ' + b"[" * 100_000, "nested too deeply"),
        (database("CREATE TABLE people (name)"), "no rows in CUPTI_ACTIVITY_KIND_KERNEL"),
        (
            database("CREATE TABLE StringIds (id)", "CREATE TABLE NVTX_EVENTS (x)"),
            "Export it again",
        ),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line_that_names_the_cause(content, message):
    with pytest.raises(BadInput) as refusal:
        read(content)
    assert message in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_fault_is_named_by_its_byte_without_reading_on(monkeypatch):
    monkeypatch.setattr(kineto, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(kineto, "MAX_BYTES", 16_000)
    at = CLEAN.index(b'"pid": 0', 9000) + 7
    with pytest.raises(BadInput, match=f"near byte {at:,}"):
        read(CLEAN[:at] + b"@" + CLEAN[at:])


def test_a_file_past_the_limit_is_refused_packed_or_not(monkeypatch):
    with Path("large.json").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(BadInput, match="is over 2 GiB"):
        advise("large.json")
    monkeypatch.setattr(kineto, "MAX_BYTES", 10_000)
    with pytest.raises(BadInput, match="unpacks to over"):
        read(gzip.compress(CLEAN))


def test_nsight_correlations_are_joined_within_each_process():
    rows = [
        f"INSERT INTO CUPTI_ACTIVITY_KIND_{table} VALUES "
        f"({start}, {start + 1000}, {n}, 1, {pid << 24}{more})"
        for pid, lag in ((1, 5000), (2, 9000))
        for n in range(1, 200)
        for table, start, more in (
            ("RUNTIME", n * 10**5 + pid * 1000, ""),
            ("KERNEL", n * 10**5 + pid * 1000 + lag, f", {pid}"),
        )
    ]
    content = database(
        "CREATE TABLE StringIds (id, value)",
        "INSERT INTO StringIds VALUES (1, 'work')",
        "CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, correlationId, nameId, globalTid)",
        "CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL"
        " (start, end, correlationId, demangledName, globalPid, deviceId)",
        *rows,
    )
    assert [rank.launch_lag_us for rank in read(content, "odd ?#name.sqlite").ranks] == [5, 9]


def test_reading_a_file_imports_neither_torch_nor_scipy():
    code = f"""if True:
        import sys
        from perfadvisor.cli import app
        app(["advise", {TRACE.save()!r}], standalone_mode=False)
        assert not {{"torch", "scipy"}} & set(sys.modules)
    """
    assert b"top kernels" in subprocess.check_output([sys.executable, "-c", code])


def test_a_folders_files_are_read_in_any_case_or_named():
    Path("traces").mkdir()
    for rank, name in enumerate(["r0.json", "R1.JSON.GZ", "r2.json.bak"]):
        content = TRACE.text(distributedInfo={"rank": rank}).encode()
        Path("traces", name).write_bytes(gzip.compress(content) if rank == 1 else content)
    result = advise("traces")
    assert len(result.ranks) == 2 and any("Not read: r2.json.bak" in w for w in result.warnings)
