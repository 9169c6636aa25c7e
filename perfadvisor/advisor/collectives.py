"""Splits a trace's communication by the kind of collective."""

from perfadvisor.advisor.spans import Spans
from perfadvisor.advisor.timeline import Kind, Timeline, spans

_PATTERNS = {
    "all-gather": "all_?gather",
    "reduce-scatter": "reduce_?scatter",
    "all-reduce": "all_?reduce",
    "all-to-all": "all_?to_?all|send_?recv",
    "broadcast": "broadcast",
}
#: gloo has no reduce-scatter. An all-reduce that starts inside one of these events stands for one.
_SCATTERING = r"^FSDP::post_backward_reduce|^c10d::.*reduce_scatter|^_c10d_functional::reduce_scat"


def by_collective(timeline: Timeline) -> dict[str, Spans]:
    if len(timeline.on_device()):
        return {
            name: spans(timeline.of(Kind.COMMUNICATION, named=f"(?i){pattern}"))
            for name, pattern in _PATTERNS.items()
        }
    events = {
        name: timeline.on_host(rf"(?i)^(gloo|mpi|ucc):.*({pattern})")
        for name, pattern in _PATTERNS.items()
    }
    all_reduces = events["all-reduce"]
    is_scattering = spans(timeline.on_host(_SCATTERING)).contains(all_reduces["start"])
    by_name = {name: spans(matching) for name, matching in events.items()}
    by_name["reduce-scatter"] |= spans(all_reduces[is_scattering])
    return by_name | {"all-reduce": spans(all_reduces[~is_scattering])}
