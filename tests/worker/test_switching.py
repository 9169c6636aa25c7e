import pytest
import torch
from helpers import BUILT_IN, make_trainer, write_plugin

from perfadvisor.protocol import PluginSpec
from perfadvisor.worker.plugin import Plugin, PluginError
from perfadvisor.worker.switching import Switchboard, can_switch


def specs(*names):
    return [PluginSpec(BUILT_IN[name]) for name in names]


def facts(trainer):
    state, group = trainer.optimizer.state, trainer.optimizer.param_groups[0]
    tensors = [(p, p.grad, state[p]["momentum_buffer"]) for p in trainer.parameters]
    layouts = [[each.stride() for each in three] for three in tensors]
    return layouts, group["fused"], group["foreach"], torch.is_anomaly_enabled()


@pytest.mark.parametrize("names", ["nhwc fused_sgd set_to_none", "fused_sgd nhwc", "foreach"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_switched_on_it_is_as_if_started_so_and_switched_off_as_if_never(arrays, names, device):
    plain, started, switched = (
        make_trainer(arrays, *stack, device=device) for stack in ([], names.split(), [])
    )
    board = Switchboard(switched.stack)
    for step, like in enumerate([plain, started, plain, started, plain]):
        if step:
            board.set(specs(*names.split()) if like is started else [])
        for trainer in (plain, started, switched):
            trainer.step()
        assert facts(switched) == facts(like)
    torch.testing.assert_close(switched.parameters, plain.parameters, atol=2e-3, rtol=0)


def test_adam_is_unfused_again_and_anomalies_are_detected_again(arrays):
    trainer = make_trainer(arrays)
    trainer.optimizer = trainer.stack.training.optimizers[0] = torch.optim.AdamW(trainer.parameters)
    board, group = Switchboard(trainer.stack), trainer.optimizer.param_groups[0]
    with torch.autograd.set_detect_anomaly(True):
        for is_on in (False, True, False):
            board.set(specs("fused_adam", "anomaly_off") * is_on)
            trainer.step()
            assert (bool(group["fused"]), torch.is_anomaly_enabled()) == (is_on, not is_on)
    assert {float(each["step"]) for each in trainer.optimizer.state.values()} == {3}


def test_a_model_with_a_compile_method_of_its_own_is_uncompiled_again(arrays):
    trainer = make_trainer(arrays)
    trainer.model.compile = lambda **_: pytest.fail("it may wrap its layers for good")
    board = Switchboard(trainer.stack)
    for is_on in (True, False):
        board.set(specs("compile") * is_on)
        assert (trainer.model._compiled_call_impl is not None) == is_on


def test_a_switch_that_does_not_undo_is_refused_and_an_older_plugin_has_none(arrays):
    body = """
        @hookimpl
        def perfadvisor_model(model): model.marked = True
        @hookimpl
        def perfadvisor_in_effect(training): return hasattr(training.models[0], "marked")
        """
    stack = make_trainer(arrays).stack
    assert not can_switch(Plugin(str(write_plugin("older", body))), stack)
    body += "@hookimpl\n        def perfadvisor_switch(): return lambda: None"
    board = Switchboard(stack)
    board.set([PluginSpec(str(write_plugin("sticky", body)))])
    with pytest.raises(PluginError, match="still in effect"):
        board.set([])
