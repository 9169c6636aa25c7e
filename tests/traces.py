"""Builds small PyTorch profiler traces with a planted fault."""

import itertools
import json
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations

HALF_PRODUCT = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"


def advise(*paths, plugins=(), subject=None):
    warnings = []
    timelines = read_timelines(list(map(Path, paths)), warnings.append)
    return advise_on(timelines, rule_locations(plugins), subject or Subject(), warnings)


def ids(result):
    return [finding.id for finding in result.findings]


class Trace:
    """A host that launches kernels into one stream. Times are in microseconds."""

    def __init__(self):
        self.events, self.now, self.gpu_free = [], 1e15, 0
        self._correlations = itertools.count(1)

    def add(self, cat, name, start, length, **args):
        tid = "stream 7" if cat in ("kernel", "gpu_memcpy") else 1
        event = {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid}
        self.events.append(event | {"ts": start, "dur": length, "args": args})

    def host(self, name, length, cat="user_annotation"):
        self.add(cat, name, self.now, length)
        self.now += length

    def launch(self, name, length, cat="kernel", gap=10):
        link = {"correlation": next(self._correlations)}
        self.add("cuda_runtime", "cudaLaunchKernel", self.now, 5, **link)
        start = max(self.now + 10, self.gpu_free)
        self.add(cat, name, start, length, **link)
        self.gpu_free, self.now = start + length, self.now + gap

    def wait(self):
        self.host("cudaStreamSynchronize", max(1, self.gpu_free - self.now), "cuda_runtime")

    def during(self, name, work):
        start = self.now
        work()
        self.add("user_annotation", name, start, self.now - start)

    def kernels(self, name=HALF_PRODUCT, count=20, length=500, gap=480):
        for _ in range(count):
            self.launch(name, length, gap=gap)

    def steps(self, body=None, backward=None, count=4):
        def step():
            if body:
                body(self)
            self.during("backward", lambda: (backward or Trace.kernels)(self))

        for number in range(count):
            self.during(f"ProfilerStep#{number}", step)
        return self

    def text(self, **facts):
        return json.dumps({"schemaVersion": 1, "traceEvents": self.events, **facts}, indent=1)

    def save(self, name="trace.json", **facts):
        Path(name).write_text(self.text(**facts))
        return name
