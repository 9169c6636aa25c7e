"""Runs a command, and prints its peak memory in bytes, as a limit on memory would count it.

That is the peak resident memory of its largest process, plus the most that this one's children,
such as loader workers, had to themselves.
"""

import contextlib
import resource
import subprocess
import sys

import psutil


def workers_bytes(started: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):  # a process has just ended
        processes = [started, *started.children(recursive=True)]
        largest = max(processes, key=lambda process: process.memory_info().rss)
        return sum(child.memory_full_info().uss for child in largest.children())
    return 0


with psutil.Popen(sys.argv[1:]) as command:
    workers = 0
    while command.poll() is None:
        workers = max(workers, workers_bytes(command))
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            command.wait(1)
print(f"\npeak bytes: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 + workers}")
sys.exit(command.returncode)
