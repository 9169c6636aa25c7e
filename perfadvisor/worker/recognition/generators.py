"""Times the batches of a plain generator or iterator, which no patch of torch's can see."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from perfadvisor.worker.loops.feeds import Feed

#: Following more calls than this would slow the script. The batch then ends at torch's next call.
_MOST_EVENTS = 500


class FeedTimer:
    """It uses Python's profiling hook, and only from a step's end until the batch is made."""

    def __init__(self, feed: Feed, enter: Callable[[], None], leave: Callable[[], None]) -> None:
        self._codes, self._enter, self._leave = feed.codes, enter, leave
        self._events = self._frame = 0
        self._is_armed = False

    def arm(self) -> None:
        if sys.getprofile() is None:
            self._events, self._is_armed = 0, True
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        self._disarm()
        if self._frame:
            self._frame = 0
            self._leave()

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        if not self._frame and event == "call" and frame.f_code in self._codes:
            self._is_armed = False  # or beginning the step would stop it
            self._enter()
            self._events, self._frame, self._is_armed = 0, id(frame), True
        elif event == "return" and id(frame) == self._frame:
            self._frame = 0
            self._leave()
        elif self._events > _MOST_EVENTS * (1 if self._frame else 20):
            self._disarm()
