"""Autograd records a traceback for every operator, and checks every gradient."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import tried


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if (trial := tried(profile, "anomaly_off")) is None:
        return None
    likely, most, evidence = trial
    title = "Anomaly detection is on"
    return Finding("anomaly_detection", title, evidence, most, ["anomaly_off"], likely_ms=likely)
