"""Reads a trace of the PyTorch profiler, a block of events at a time."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import msgspec

from perfadvisor.advisor.repair import KNOWN_CAUSE, repair
from perfadvisor.advisor.timeline import MAX_BYTES, Builder, Kind, Timeline
from perfadvisor.errors import BadInput
from perfadvisor.protocol import OWN_WAIT

BLOCK_BYTES = 2**20
#: Limits on the text before the events, and on one event. Real traces stay far below both.
MAX_HEAD_BYTES, MAX_PIECE_BYTES = 2**23, 2**26
_KINDS = {
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.COPY),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), Kind.CALL),
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    "user_annotation": Kind.RANGE,
}
_KINDS |= {spell(name): kind for name, kind in _KINDS.items() for spell in (str.title, str.upper)}
_EVENTS_BEGIN = re.compile(rb'\A\s*\[(?=\s*[{\]])|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = [re.compile(rb"\}\s*,\s*(?=\{" + key + b")") for key in (rb'\s*"ph"', b"")]
_ADVICE = "Give what torch.profiler's export_chrome_trace wrote, or an Nsight Systems report."


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    device: Any = None
    sequence: Any = msgspec.field(default=None, name="Sequence number")
    allocated: Any = msgspec.field(default=None, name="Bytes")
    device_type: Any = msgspec.field(default=None, name="Device Type")


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: _Arguments | None = None


class _Live(msgspec.Struct):
    optimizations: list[str] = []
    is_on_gpu: bool = False
    page_faults: float = 0
    page_fault_ms: float = 0
    allocator_is_tuned: bool = False
    host_reads: dict[str, float] = {}
    host_read_places: list[tuple[str, int, str, float]] = []


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]
    device_properties: list[dict[str, Any]] | None = None
    distributed_info: dict[str, Any] | None = None
    perfadvisor: _Live | None = None


_decode = msgspec.json.Decoder(_Document | list[_Event], strict=False).decode
_decode_events = msgspec.json.Decoder(list[_Event], strict=False).decode


class NotATrace(BadInput):
    """The file is something other than a trace. In a folder, it is skipped with a warning."""


class _EndsEarly(Exception):
    """The JSON is valid so far, but is not one complete value."""


def _link(arguments: _Arguments) -> int:
    """Return the id that links a GPU call to its kernel, or an operator to its backward, or 0."""
    has_sequence = isinstance(arguments.sequence, int)
    return arguments.correlation or (arguments.sequence + 1 if has_sequence else 0)


class _Reader:
    def __init__(self, path: Path, file: BufferedIOBase, for_lines: bool) -> None:
        self._path, self._file, self._for_lines = path, file, for_lines
        self._allocations: list[tuple[float, int, bool]] = []
        self._builder = Builder()
        self._device: Any = None
        self._bytes_read = 0
        self._categories: set[str | None] = set()

    def _read_block(self, buffered_bytes: int) -> bytes:
        """Read at least as much as is buffered, so that a long event is not searched many times."""
        block = self._file.read(max(BLOCK_BYTES, buffered_bytes))
        self._bytes_read += len(block)
        if self._bytes_read > MAX_BYTES:
            raise too_large(self._path, "unpacks to")
        return block

    def _add_events(self, events: list[_Event]) -> None:
        names, threads = self._builder.names, self._builder.threads
        kept = [e for e in events if e.ph == "X" and e.cat in _KINDS and e.ts is not None]
        links = ((e.args and e.args.correlation) or 0 for e in kept)
        if self._for_lines:
            links = (_link(e.args) if e.args else 0 for e in kept)
            memory = ((e.ts or 0, e.args) for e in events if e.name == "[memory]" and e.args)
            self._allocations += ((ts, a.allocated, bool(a.device_type)) for ts, a in memory)
        self._builder.add(
            (_KINDS[e.cat or ""], names[e.name or ""], threads[e.tid], e.ts or 0, e.dur or 0, link)
            for e, link in zip(kept, links, strict=True)
        )
        if self._device is None:
            self._categories.update(e.cat for e in events)
            kernels = (e for e in kept if _KINDS[e.cat or ""] == Kind.KERNEL and e.args)
            self._device = next((e.args.device for e in kernels if e.args), None)

    def _add_whole_events(self, buffer: bytes, read_beyond: int) -> bytes:
        """Add the complete events at the start of `buffer`, and return the rest.

        A pattern suggests where to cut. The cut lies between two events if the text before it
        parses.
        """
        near_end = len(buffer) * 63 // 64 - 2000
        likely, possible = (list(pattern.finditer(buffer, near_end)) for pattern in _BETWEEN_EVENTS)
        cuts = possible[-2:] + likely[-3:]
        for cut in reversed(cuts):
            piece = b"[" + buffer[: cut.start() + 1] + b"]"
            try:
                self._add_events(self._parse(piece, _decode_events, 1 + len(buffer) + read_beyond))
                return buffer[cut.end() :]
            except _EndsEarly:
                continue
        return buffer

    def _parse(self, content: bytes, decode: Callable[[bytes], Any], from_end: int) -> Any:
        """Decode `content`, and repair it if needed.

        It starts `from_end` bytes before the end of what has been read, which locates an error.
        """
        try:
            try:
                return decode(content)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, UnicodeError) as error:
                if decode is _decode_events and re.search("truncated|trailing char", str(error)):
                    # The cut was inside an event. A repair could make it parse, and hide that.
                    raise _EndsEarly from None
                return decode(repaired := repair(content))
        except msgspec.ValidationError as error:
            raise NotATrace(f"{self._path} is not a trace ({error}). {_ADVICE}") from None
        except msgspec.DecodeError as error:
            position = re.search(r"\(byte (\d+)\)", str(error))
            is_a_cut = decode is _decode_events
            if not position or (
                is_a_cut and (int(position[1]) > len(repaired) - 3 or "trailing char" in str(error))
            ):
                raise _EndsEarly from None
            byte = max(0, self._bytes_read - from_end + int(position[1]))
            problem = f"{self._path} is not valid JSON near byte {byte:,}. {KNOWN_CAUSE}"
            raise BadInput(problem) from None

    def _find_events(self) -> tuple[bytes, bytes]:
        """Return the text before the first event, and what has been read after it."""
        buffer = self._read_block(0)
        if not buffer.strip() and len(buffer) < BLOCK_BYTES:
            raise BadInput(f"{self._path} is empty. Did the profiler stop before it could write?")
        if buffer[257:262] == b"ustar" or buffer.startswith(b"PK"):
            raise NotATrace(f"{self._path} is an archive. Unpack it, and give the traces in it.")
        while not (buffer.lstrip()[:1] in b"{[" and (begin := _EVENTS_BEGIN.search(buffer))):
            block = self._read_block(len(buffer)) if buffer.lstrip()[:1] == b"{" else b""
            if not block and b'"schemaVersion"' in buffer[:100]:
                raise _cut_off(self._path)
            if not block or len(buffer) > MAX_HEAD_BYTES:
                raise NotATrace(f"{self._path} is not a trace: it has no traceEvents. {_ADVICE}")
            buffer += block
        return buffer[: begin.end()], buffer[begin.end() :]

    def read(self) -> Timeline:
        head, buffer = self._find_events()
        while block := self._read_block(len(buffer)):
            buffer = self._add_whole_events(buffer, len(block)) + block
            if len(buffer) > MAX_PIECE_BYTES:
                raise NotATrace(f"{self._path} has over {MAX_PIECE_BYTES >> 20} MiB in one event.")
        try:
            document = self._parse(head + buffer, _decode, len(head + buffer))
        except _EndsEarly:
            raise _cut_off(self._path) from None
        self._add_events(document if isinstance(document, list) else document.trace_events)
        timeline = self._builder.finish(self._path.name)
        if not len(timeline.events):
            raise NotATrace(f"{self._path} has no operator, range or GPU event in it. {_ADVICE}")
        timeline.drop_calls_within(OWN_WAIT)
        timeline.has_other_accelerator = any(
            category.endswith("_runtime") and category not in _KINDS
            for category in self._categories
            if category
        )
        timeline.allocations = sorted(
            (time - timeline.origin, size, on_gpu) for time, size, on_gpu in self._allocations
        )
        if isinstance(document, _Document):
            _add_metadata(timeline, document, self._device)
        return timeline


def _add_metadata(timeline: Timeline, document: _Document, device: Any) -> None:
    rank, size = map((document.distributed_info or {}).get, ("rank", "world_size"))
    if isinstance(rank, int) and isinstance(size, int):
        timeline.rank, timeline.world_size = rank, size
    names = (p.get("name") for p in document.device_properties or () if p.get("id") == device)
    timeline.gpu = next(map(str, filter(None, names)), None)
    timeline.live = msgspec.structs.asdict(document.perfadvisor) if document.perfadvisor else {}


def _cut_off(path: Path) -> BadInput:
    return BadInput(f"{path} is cut off. Copy it again, or let the profiler finish writing it.")


def too_large(path: Path, how: str) -> BadInput:
    return BadInput(f"{path} {how} over {MAX_BYTES >> 30} GiB. Record fewer steps; 3 are enough.")


def read_kineto(path: Path, is_packed: bool, for_lines: bool = False) -> Timeline:
    """Read a trace. `for_lines` also reads allocations, and links operators to their backward."""
    try:
        with (gzip.open if is_packed else open)(path, "rb") as file:
            # The parser takes only UTF-8 without a BOM, and PowerShell saves files as UTF-16.
            encoding = json.detect_encoding(file.peek(4))  # type: ignore[attr-defined]
            utf8 = codecs.EncodedFile(file, "utf-8", encoding, "replace")  # type: ignore[arg-type]
            return _Reader(path, utf8, for_lines).read()  # type: ignore[arg-type]
    except EOFError:
        raise _cut_off(path) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except (RecursionError, OverflowError):
        raise NotATrace(
            f"{path} is nested too deeply, or has too large a number. {_ADVICE}"
        ) from None
