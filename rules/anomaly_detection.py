"""Autograd records a traceback for every operator, and checks every gradient."""

from perfadvisor import Finding, Profile, hookimpl

from .common import tried


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    title = "Anomaly detection is on"
    return tried(profile, Finding("anomaly_detection", title, "", 0.0, ["anomaly_off"]))
