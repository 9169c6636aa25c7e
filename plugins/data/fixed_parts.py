"""Separates the part of a sample that is the same in every epoch from its random augmentation.

The fixed part is all that happens before the first transform, in a `Compose`, that uses random
numbers. A sample has one only if nothing else uses them, and if that `Compose` has the last word.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from perfadvisor import toolkit
from perfadvisor.toolkit import host_random_state
from perfadvisor.toolkit.datasets import first_change, holders_of, in_a_fork, open_handle, state_of

from .sample_store import serialised

#: A trial reads up to this many samples, for up to these seconds.
TRIED_SAMPLES, TRIAL_SECONDS = 24, 0.12
#: Code that calls one of these has a source of randomness of its own.
_OWN_RANDOMNESS = {"urandom", "getrandom", "seed", "manual_seed", "uuid1", "time", "time_ns"}
_IS_RANDOM = "reading a sample uses random numbers outside the last transforms of a Compose"


@dataclass
class _Unfinished:
    """Stands in a stored sample for the output of a `Compose`, before its random transforms."""

    compose: int
    call: int
    value: Any


def _is_compose(holder: Any) -> bool:
    has_list = isinstance(getattr(holder, "__dict__", {}).get("transforms"), list)
    return (
        has_list
        and type(holder).__module__.startswith("torchvision.")
        and (type(holder).__name__ == "Compose")
    )


class SampleReader:
    """Reads a data set's samples, and splits each into a fixed part and the transforms after it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._composes = [holder for _, holder in holders_of(loader) if _is_compose(holder)]
        #: For each `Compose` that uses random numbers, the first transform that does.
        self.cuts: dict[int, int] = {}

    @contextlib.contextmanager
    def _replacing(self, make: Any) -> Iterator[None]:
        """Replace each `Compose`'s transforms with `make(number, transforms)`."""
        with contextlib.ExitStack() as replaced:
            for number, compose in enumerate(self._composes):
                replaced.callback(setattr, compose, "transforms", compose.transforms)
                compose.transforms = make(number, compose.transforms)
            yield

    def find_cuts(self, indices: Sequence[int]) -> None:
        def noting(number: int, position: int, transform: Any) -> Any:
            def run(*inputs: Any) -> Any:
                before, output = host_random_state(), transform(*inputs)
                if before != host_random_state():
                    self.cuts[number] = min(position, self.cuts.get(number, position))
                return output

            return run

        with self._replacing(lambda n, steps: [noting(n, *step) for step in enumerate(steps)]):
            for index in indices:
                self.dataset[index]

    def read(self, index: int) -> tuple[Any, bytes | None]:
        """Read a sample as the script would. Return it, and its fixed part if it has one."""
        calls: list[tuple[_Unfinished, Any, bytes]] = []
        state, is_fixed, depth = host_random_state(), True, 0

        def with_a_cut(number: int, transforms: list[Any]) -> list[Any]:
            def rest(*inputs: Any) -> Any:
                nonlocal state, is_fixed, depth
                is_outermost, depth = not depth, depth + 1
                is_fixed &= len(inputs) == 1 and (not is_outermost or state == host_random_state())
                kept = _Unfinished(number, len(calls), copy.deepcopy(inputs[0]))
                for transform in transforms[self.cuts[number] :]:
                    output = transform(*inputs)
                    inputs = output if len(inputs) > 1 else (output,)
                state, depth = host_random_state(), depth - 1
                if is_outermost:
                    calls.append((kept, output, serialised(output)))
                return output

            return [*transforms[: self.cuts[number]], rest] if number in self.cuts else transforms

        with self._replacing(with_a_cut):
            sample = self.dataset[index]
        if not is_fixed or state != host_random_state():
            return sample, None
        leaves, layout = toolkit.tree_flatten(sample)
        for kept, output, content in calls:
            places = [place for place, leaf in enumerate(leaves) if leaf is output]
            if len(places) != 1 or content != serialised(output):
                return sample, None
            leaves[places[0]] = kept
        return sample, serialised((bool(calls), toolkit.tree_unflatten(leaves, layout)))

    def finish(self, fixed_part: bytes) -> Any:
        """Return the sample for this fixed part, with fresh augmentation."""
        is_unfinished, sample = pickle.loads(fixed_part)
        if not is_unfinished:
            return sample
        leaves, layout = toolkit.tree_flatten(sample)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, _Unfinished)]
        for place in sorted(places, key=lambda place: leaves[place].call):
            number, value = leaves[place].compose, leaves[place].value
            for transform in self._composes[number].transforms[self.cuts[number] :]:
                value = transform(value)
            leaves[place] = value
        return toolkit.tree_unflatten(leaves, layout)


@dataclass
class CacheTrial:
    """What reading a few samples has shown. The figures are means for one sample."""

    cuts: dict[int, int]
    stored_bytes: float
    read_seconds: float
    cached_seconds: float


def _has_own_randomness(reader: SampleReader, index: int) -> bool:
    called = set()

    def note(frame: Any, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event == "c_call" else frame.f_code.co_name
        # Libraries read the clock for their logs and locks.
        if "time" not in name or toolkit.is_user_file(frame.f_code.co_filename):
            called.add(name)

    sys.setprofile(note)
    try:
        reader.dataset[index]
    finally:
        sys.setprofile(None)
    return bool(called & _OWN_RANDOMNESS)


def _timed(function: Any, inputs: Sequence[Any]) -> float:
    began = time.perf_counter()
    for value in inputs:
        function(value)
    return (time.perf_counter() - began) / len(inputs)


def _try(loader: DataLoader[Any]) -> CacheTrial | str:
    reader, length = SampleReader(loader), len(loader.dataset)  # type: ignore[arg-type]
    reader.dataset[0]  # the first read may open a file, or import a module
    before, seconds = state_of(loader), _timed(reader.dataset.__getitem__, [length - 1])
    count = max(3, min(TRIED_SAMPLES, int(TRIAL_SECONDS / 4 / seconds)))
    indices = range(0, length, max(1, length // count))
    reader.find_cuts(indices)
    parts = [reader.read(index)[1] for index in indices]
    if None in parts or _has_own_randomness(reader, 0):
        return _IS_RANDOM
    if parts != [reader.read(index)[1] for index in indices]:
        return "a sample differs each time that it is read"
    if name := first_change(before, state_of(loader)):
        return f"reading a sample changes {name}"
    size = sum(len(part or b"") for part in parts) / len(parts)
    read = getattr(reader.dataset, "__getitems__", None)
    read_seconds = _timed(read, [[*indices]]) / len(indices) if read else None
    read_seconds = read_seconds or _timed(reader.dataset.__getitem__, indices)
    return CacheTrial(reader.cuts, size, read_seconds, _timed(reader.finish, parts))


_trials: WeakKeyDictionary[DataLoader[Any], CacheTrial | str] = WeakKeyDictionary()


def try_caching(loader: DataLoader[Any]) -> CacheTrial | str:
    """Read a few samples in another process. Return what they show, or why none can be cached."""
    if loader not in _trials:
        _trials[loader] = _try_in_a_fork(loader)
    return _trials[loader]


def _try_in_a_fork(loader: DataLoader[Any]) -> CacheTrial | str:
    def trial() -> CacheTrial | str:
        try:
            return _try(loader)
        except Exception as error:
            return f"its samples cannot be stored: {type(error).__name__}: {str(error)[:200]}"

    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return "it needs a DataLoader that makes batches from indices"
    if name := open_handle(loader):
        return f"{name} is open, and may give other data later"
    return in_a_fork(trial, "reading a sample in another process crashed or hung")


def has_side_effects(loader: DataLoader[Any]) -> bool:
    """Whether reading a sample changes the data set, or sets a seed. True if that is unknown."""

    def read_first() -> bytes:
        with toolkit.keeping_random_state():
            return serialised(loader.dataset[0])

    def trial() -> bool:
        with contextlib.suppress(Exception):
            first, before = read_first(), state_of(loader)
            is_changed = read_first() != first or first_change(before, state_of(loader))
            return bool(is_changed) or _has_own_randomness(SampleReader(loader), 0)
        return True

    return not isinstance(try_caching(loader), CacheTrial) and in_a_fork(trial, True)
