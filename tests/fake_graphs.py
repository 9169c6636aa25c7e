"""A stand-in for CUDA's graphs, for where there is no GPU."""

import contextlib

import torch
from perfadvisor_plugins.compilers import cuda_graphs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OperatorGraph(TorchDispatchMode):
    """Stands for CUDA's graph, with its rules. Recording changes no tensor and may read none. A
    replay runs no Python: only the same operators on the same memory, their numbers baked in."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "it waits for the GPU"
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        self.before += [(each, each.clone()) for each in tensors if 0 not in each.stride()]
        results = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, results))
        return results

    @contextlib.contextmanager
    def record(self, **_):
        with self:
            yield
        for tensor, content in reversed(self.before):
            tensor.data.copy_(content)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(
                *map(tree_leaves, (results, operator(*args, **kwargs))), strict=True
            ):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

    def pool(self):
        return None


def install(put=setattr):
    put(cuda_graphs, "_why_not", lambda _: None)
    put(torch.cuda, "CUDAGraph", OperatorGraph)
    put(torch.cuda, "graph", OperatorGraph.record)
    put(torch.cuda, "stream", contextlib.nullcontext)
    for name in (
        "Stream",
        "set_stream",
        "current_stream",
        "synchronize",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        put(torch.cuda, name, lambda *_: None)
