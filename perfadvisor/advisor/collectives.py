"""Tells a trace's kinds of communication apart."""

from perfadvisor.advisor.spans import Spans
from perfadvisor.advisor.timeline import Kind, Timeline, spans

_PATTERNS = {
    "all-gather": "all_?gather",
    "reduce-scatter": "reduce_?scatter",
    "all-reduce": "all_?reduce",
    "all-to-all": "all_?to_?all|send_?recv",
    "broadcast": "broadcast",
}
#: gloo has no reduce-scatter of its own: it runs an all-reduce while one of these waits.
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
    reducing = events["all-reduce"]
    is_scattering = spans(timeline.on_host(_SCATTERING)).contains(reducing["start"])
    found = {name: spans(own) for name, own in events.items()}
    found["reduce-scatter"] |= spans(reducing[is_scattering])
    return found | {"all-reduce": spans(reducing[~is_scattering])}
