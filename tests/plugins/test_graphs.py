"""`cache_graph` must give what PyTorch Geometric would, whatever happens to the graph."""

import pytest
import torch
from helpers import built_in

from perfadvisor import Training

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture
def layer():
    return pytest.importorskip("torch_geometric.nn").GCNConv(3, 2)


@pytest.fixture
def plugin(layer):
    undo = (plugin := built_in("cache_graph")).call("switch")
    yield plugin
    undo()


def test_another_graph_and_one_changed_in_place_are_normalised_anew(layer, plugin):
    def outputs():
        torch.manual_seed(0)
        nodes, edges, weights = torch.randn(9, 3), torch.randint(8, (2, 30)), torch.rand(30)
        with torch.inference_mode():
            seen = [layer(nodes, edges)]
        seen += [layer(nodes, edges), layer(nodes[:8], edges), layer(nodes, edges.flip(0))]
        seen[1].sum().backward()
        for changed in (edges, weights):
            seen.append(layer(nodes, edges, weights))
            changed.numpy()[..., :9] = 1
        return [*seen, layer(nodes, edges, weights), torch.jit.script(layer)(nodes, edges)]

    expected = outputs()
    plugin.call("setup")
    torch.testing.assert_close(outputs(), expected, rtol=0, atol=0)
    assert plugin.call("in_effect")


def test_learned_edge_weights_are_refused_and_keep_their_gradients(layer, plugin):
    nodes, edges = torch.randn(9, 3), torch.randint(9, (2, 30))
    weights, training = torch.rand(30, requires_grad=True), Training(torch.device("cpu"), "script")
    with plugin.call("watch", training=training):
        expected = torch.autograd.grad(layer(nodes, edges, weights).sum(), weights)
    assert "fixed graph" in plugin.call("unavailable", training=training)
    plugin.call("setup")
    for _ in range(2):
        gradient = torch.autograd.grad(layer(nodes, edges, weights).sum(), weights)
        torch.testing.assert_close(gradient, expected)


def test_a_result_that_is_the_callers_own_tensor_is_not_kept(layer, plugin):
    layer.add_self_loops = False
    nodes, edges = torch.randn(9, 3), torch.randint(9, (2, 30))
    expected = layer(nodes, edges)
    plugin.call("setup")
    layer(nodes, changed := edges.clone())
    changed.zero_()
    assert layer(nodes, edges).equal(expected)
