"""What CUDA and its libraries do differently, reproduced with CPU and meta tensors."""

import copy
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from helpers import built_in, perfadvisor, write_plugin
from perfadvisor_plugins.compilers import graph_capture
from perfadvisor_plugins.data import prefetch
from torch import nn
from torchvision.tv_tensors import Mask

from perfadvisor import Training, toolkit
from perfadvisor.worker import devices, settings
from perfadvisor.worker.checking.check import Check
from perfadvisor.worker.faults import fault_of
from perfadvisor.worker.probe.data_parallel import ParallelCopies


def test_the_device_is_that_of_the_steps_and_not_of_a_trial_pass_before_them():
    body = """
        @hookimpl
        def perfadvisor_phase(name, training):
            if name == "backward":
                print("backward on", training.device)
    """
    Path("train.py").write_text(
        "import torch\ntorch.__future__.set_swap_module_params_on_conversion(True)\n"
        "torch.is_autocast_enabled = lambda *_: False  # the meta device has no autocast\n"
        "model = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "model(torch.ones(2))\nmodel.to('meta')\n"
        "model(torch.ones(2, device='meta')).sum().backward()\n"
    )
    flags = ["--plugin", write_plugin("where", body), "--opt", "where"]
    done = perfadvisor("run", *flags, "--", sys.executable, "train.py", code=None)
    assert "backward on meta" in done.stdout


def test_observing_attention_keeps_no_tensor_alive():
    alive = []

    class Attention(nn.Module):
        def forward(self, values):
            scores = (queries := values * 2) @ values.mT
            alive.extend(map(weakref.ref, (queries, scores)))
            return scores.softmax(-1) @ values

    model = nn.Sequential(Attention(), Attention())
    training = Training(torch.device("cpu"), "script", models=[model])
    with built_in("sdpa").call("watch", training=training), torch.no_grad():
        model(torch.ones(2, 2, 4, 4))
        assert [reference() for reference in alive] == [None] * 4
    assert "in 2 modules" in built_in("sdpa").call("detail", training=training)


def test_data_parallels_copies_get_bf16_and_call_their_own_layers():
    model, copies, seen = nn.Linear(2, 2), ParallelCopies(), []
    copies.note_before_plugins(model)
    model.forward = lambda _: pytest.fail("this is the first GPU's module")
    toolkit.set_compiled_call(model, model.forward)
    copies.plugin_autocasts = True
    # On a CPU the threads' default is bf16, so fp16 stands for the type that would be lost.
    with torch.autocast("cpu", torch.float16):
        replica = copies.replicate(nn.Module._replicate_for_data_parallel, model)
    replica.weight, replica.bias = model.weight * 1, model.bias * 1

    def in_a_thread():
        with torch.autocast("cpu", enabled=True):  # as in torch's parallel_apply
            seen.append(replica(torch.ones(2)).dtype)

    (thread := threading.Thread(target=in_a_thread)).start()
    thread.join()
    assert seen == [torch.float16]


@pytest.mark.usefixtures("undo_check_patches")
def test_a_batch_behaves_as_usual_although_its_copies_are_intercepted():
    training, labels = Training(torch.device("cuda"), "script"), torch.ones(4, 1)
    Check(training).saw_loaded([labels])
    built_in("pin_memory").call("batch", batch=[labels], training=training)
    labels.squeeze_(1).requires_grad_()
    assert vars(labels) == vars(copy.deepcopy(labels)) == {}
    assert labels.to("meta").shape == (4,) and labels.to("meta").requires_grad
    assert labels.to(torch.ones(2, dtype=torch.float64, device="meta")).dtype == torch.float64


@pytest.mark.parametrize(
    "change", [None, lambda t: t.squeeze_(1), lambda t: t.add_(1), torch.Tensor.requires_grad_]
)
def test_a_prefetched_copy_is_used_only_if_the_batch_is_unchanged(change):
    labels = torch.ones(4, 1)
    ahead, identity = labels.to("meta"), prefetch._identity(labels)
    toolkit.on_copy(labels, lambda *call: prefetch._use_copy([ahead], identity, *call))
    change and change(labels)
    assert (labels.to("meta") is ahead) is (change is None)


def test_a_graph_needs_room_for_an_eager_step_beside_it():
    class Full(devices.Device):
        def free_bytes(self):
            return 2 * 2**30

    graph_capture.require_room(Full(None), 2**30, [])
    with pytest.raises(RuntimeError, match="a graph and an eager step need"):
        graph_capture.require_room(Full(None), 6 * 2**30, [])


@pytest.mark.parametrize("name", ["fused_adam", "fused_sgd"])
def test_a_scripts_fused_optimizer_does_not_claim_to_unscale(name):
    kind = torch.optim.Adam if name == "fused_adam" else torch.optim.SGD
    optimizer = kind(nn.Linear(2, 2).parameters())
    built_in(name).call(
        "optimizer", optimizer=optimizer, training=Training(torch.device("cpu"), "script")
    )
    assert optimizer.param_groups[0]["fused"] and not toolkit.unscales(optimizer)


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp32"), ((8, 0), "tf32")])
def test_convolutions_use_tf32_only_on_a_gpu_that_has_it(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    training = Training(torch.device("cuda"), "script", models=[nn.Conv2d(1, 1, 1)])
    assert settings.precision(training) == precision


def test_tf32_leaves_a_scripts_own_precision_readable():
    torch.set_float32_matmul_precision("medium")
    try:
        undo = built_in("tf32").call("switch")
        built_in("tf32").call("setup")
        undo()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (
            "NCCL error in: NCCLUtils.cpp:77\nLast error:\nCuda failure 2 'out of memory'",
            "out_of_memory",
        ),
        ("FIND was unable to find an engine to execute this computation", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate", "out_of_memory"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "busy"),
        ("CUDA error: device-side assert triggered", "error"),
    ],
)
def test_memory_errors_are_recognised_in_every_librarys_words(message, kind):
    assert fault_of(RuntimeError(message)).kind == kind


def test_the_allocators_snapshot_is_read_as_torch_documents_it(monkeypatch):
    frames = [{"filename": "train.py", "line": 3, "name": "step"}]
    blocks = [{"size": 512, "state": "inactive"}, {"size": 1024, "state": "active_allocated"}]
    trace = [
        {"action": "segment_alloc", "addr": 4096, "size": 2**21},
        {"action": "alloc", "addr": 4096, "size": 400, "frames": frames},
        {"action": "free_requested", "addr": 4096, "size": 400},
        {"action": "free_completed", "addr": 4096, "size": 400},
        {"action": "oom", "size": 2**40},
    ]
    segments = [{"device": index, "address": 8192, "blocks": blocks} for index in (0, 1)]
    monkeypatch.setattr(
        torch.cuda.memory, "_snapshot", lambda: {"segments": segments, "device_traces": [[], trace]}
    )
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", lambda *_, **__: None)
    device = devices.CudaDevice(torch.device("cuda", 1))
    assert device.start_history() == [(8704, 1024, [])]
    assert device.take_history() == [(4096, 400, [("train.py", 3, "step")]), (4096, 0, [])]


def test_intercepting_copies_leaves_tensor_subclasses_as_they_are():
    toolkit.on_copy(torch.ones(1), lambda tensor, copy, *args: copy(tensor, *args))
    assert type(Mask(torch.ones(2, 2)).to(torch.float64)) is Mask
    assert nn.LazyLinear(3).to(torch.float64)(torch.ones(2).double()).shape == (3,)
