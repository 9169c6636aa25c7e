"""Anomaly detection makes autograd record every operator's traceback and check every gradient."""

from perfadvisor import Finding, Profile, hookimpl

from .common import with_trial_figures


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    title = "Anomaly detection is on"
    return with_trial_figures(
        profile, Finding("anomaly_detection", title, "", 0.0, ["anomaly_off"])
    )
