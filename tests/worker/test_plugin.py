import pytest
from helpers import make_trainer, write_plugin

from perfadvisor.worker.plugin import Plugin, PluginError
from perfadvisor.worker.status import status


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def perfadvisor_model(model): pass", "needs the @hookimpl decorator"),
        ("@hookimpl\ndef perfadvisor_modle(model): pass", "the nearest is perfadvisor_model"),
    ],
)
def test_a_hook_that_would_never_be_called_is_refused(body, message):
    with pytest.raises(PluginError, match=message):
        Plugin(str(write_plugin("mine", body)))


def test_phases_nest_inside_the_step_in_order(arrays):
    body = """
        seen = []

        @hookimpl
        @contextlib.contextmanager
        def perfadvisor_phase(name):
            seen.append(name)
            yield
            seen.append("/" + name)
    """
    plugin = Plugin(str(write_plugin("mine", body)))
    make_trainer(arrays, plugin).step()
    inner = [
        word
        for name in ("data", "zero_grad", "forward", "backward", "optimizer")
        for word in (name, "/" + name)
    ]
    assert plugin.module.seen == ["step", *inner, "/step"]


def test_phase_times_add_up_to_the_block_without_the_epoch_start(arrays):
    trainer = make_trainer(arrays)
    trainer.phases.clock.start(by_phase=True)
    trainer.step(), trainer.step()
    reading = trainer.phases.clock.stop()
    [(kind, pauses)] = reading.pauses
    assert kind == "epoch_start"
    assert set(reading.phases) == {
        "data",
        "zero_grad",
        "forward",
        "backward",
        "optimizer",
        "other",
    }
    assert 0 < sum(reading.phases.values()) <= reading.seconds - pauses + 1e-3


def test_a_hook_that_an_earlier_plugin_keeps_from_running_is_reported(arrays):
    mine = Plugin(str(write_plugin("mine", "@hookimpl\ndef perfadvisor_zero_grad(): return True")))
    trainer = make_trainer(arrays, "set_to_none", mine)
    trainer.step()
    assert status(trainer.stack).preempted == [None, ("set_to_none", "zero_grad")]


@pytest.mark.parametrize(("mark", "place"), [("tryfirst", 1), ("trylast", 0)])
def test_tryfirst_and_trylast_overrule_the_ladders_order(arrays, mark, place):
    body = f"@hookimpl({mark}=True)\ndef perfadvisor_zero_grad(): return True"
    stack = ["set_to_none"]
    stack.insert(place, Plugin(str(write_plugin("mine", body))))
    trainer = make_trainer(arrays, *stack)
    trainer.step()
    first, second = status(trainer.stack).preempted
    assert first and not second
