"""Times the batches of a plain generator or iterator, which the patches on torch cannot see."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from perfadvisor.worker.loops.feeds import Feed

#: Following more profiler events than this would slow the script. Past the limit, the batch is
#: taken to end at the next torch call.
_MAX_EVENTS = 500


class FeedTimer:
    """Calls `enter` when the feed starts to produce a batch, and `leave` when it has done so.

    It uses Python's profiling hook, but only from the end of a step until the batch is ready.
    """

    def __init__(self, feed: Feed, enter: Callable[[], None], leave: Callable[[], None]) -> None:
        self._codes, self._enter, self._leave = feed.codes, enter, leave
        self._events = self._frame_id = 0
        self._is_armed = False

    def arm(self) -> None:
        if sys.getprofile() is None:
            self._events, self._is_armed = 0, True
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        self._disarm()
        if self._frame_id:
            self._frame_id = 0
            self._leave()

    def _disarm(self) -> None:
        if self._is_armed:
            self._is_armed = False
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        if not self._frame_id and event == "call" and frame.f_code in self._codes:
            self._is_armed = False  # otherwise `stop` would disarm it as the step begins
            self._enter()
            self._events, self._frame_id, self._is_armed = 0, id(frame), True
        elif event == "return" and id(frame) == self._frame_id:
            self._frame_id = 0
            self._leave()
        elif self._events > _MAX_EVENTS * (1 if self._frame_id else 20):
            self._disarm()
