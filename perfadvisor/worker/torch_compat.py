"""Every private name of torch's that we use, and all that differs between torch 2.4 and 2.14."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import gc
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from perfadvisor.patching import holders_of
from perfadvisor.worker.process import free_host_bytes, is_user_file

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
LoaderIterator = dataloader._BaseDataLoaderIter
MAKE_ITERATOR = "_get_iterator"
IndexFetcher, StreamFetcher = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
copy_each, multiply_each = torch._foreach_copy_, torch._foreach_mul_
multiplied = torch._foreach_mul
DispatchMode = _python_dispatch.TorchDispatchMode
#: Every profiler of torch's starts through these.
PROFILER_STARTS = [(torch.autograd.profiler.profile, n) for n in ("_prepare_trace", "_start_trace")]
MODULE_CALL = nn.Module._call_impl.__code__
CAST = torch.ops.aten._to_copy.default


def _dynamo(name: str) -> Any:
    return importlib.import_module(f"torch._dynamo.{name}")


# These have torch's own signatures, so that TorchScript can still compile their callers.
if torch.__version__ >= (2, 5):  # type: ignore[operator]

    def attention_without_dropout(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
else:

    def attention_without_dropout(  # type: ignore[misc]
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Optional[Tensor] = None,  # noqa: UP045, since TorchScript reads these
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: Optional[float] = None,  # noqa: UP045
    ) -> Tensor:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale
        )


def gpu_uuid(device: torch.device) -> str:
    """As NVML spells it. Without one, as in torch 2.4, the index tells one process's GPUs apart."""
    return f"GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"


def free_bytes(device: torch.device, ranks: int) -> int:
    """For one rank. On a GPU, what torch's allocator holds unused is free too."""
    if device.type != "cuda":
        return free_host_bytes() // ranks
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)


def current_user_line() -> str:
    """The innermost line of the user's own that is running, or else of a library's but torch's."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    places = [each for each in frames if is_user_file(each[0]) or "/models/" in each[0]]
    return f"{places[0][0].rpartition('/')[2]}:{places[0][1]}" if places else ""


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def end_loader_workers(loader: Any) -> None:
    loader._iterator = None


@contextlib.contextmanager
def emptying_loader_queues() -> Iterator[None]:
    """Each loader asks its workers for no new batch until it has given out all the earlier ones."""
    kind: Any = dataloader._MultiProcessingDataLoaderIter
    ask_for_batch = kind._try_put_index
    owed: dict[Any, int | None] = {}

    def catch_up(iterator: Any) -> None:
        for _ in range(0 if iterator._shutdown else owed[iterator] or 0):
            ask_for_batch(iterator)
        owed[iterator] = None

    def hold_back(iterator: Any) -> None:
        is_new_epoch = iterator._send_idx == 0
        if is_new_epoch or (count := owed.get(iterator, 0)) is None:
            owed[iterator] = None
            ask_for_batch(iterator)
            return
        owed[iterator] = count + 1
        # A task is its worker's number and, once it has come, its batch. A stream's worker can end.
        tasks = iterator._task_info.values()
        if not any(len(task) > 1 or iterator._workers_status[task[0]] for task in tasks):
            catch_up(iterator)

    kind._try_put_index = hold_back
    try:
        yield
    finally:
        kind._try_put_index = ask_for_batch
        for iterator in owed:
            catch_up(iterator)


@functools.cache
def allow_bypassing_workers(bypasses: Callable[[Any], bool]) -> None:
    """From now on, a loader reads a batch again by itself if `bypasses(dataset)`."""
    kind: Any = dataloader._MultiProcessingDataLoaderIter
    next_index, next_data = kind._next_index, kind._next_data

    def note_index(iterator: Any) -> Any:
        if iterator._send_idx == 0 or "perfadvisor_asked" not in vars(iterator):
            iterator.perfadvisor_asked = collections.deque()
        iterator.perfadvisor_asked.append(index := next_index(iterator))
        return index

    def take_or_read(iterator: Any) -> Any:
        batch, asked = next_data(iterator), vars(iterator).get("perfadvisor_asked")
        index = asked.popleft() if asked else None
        if not bypasses(iterator._dataset):
            return batch
        options = iterator._auto_collation, iterator._collate_fn, iterator._drop_last
        return IndexFetcher(iterator._dataset, *options).fetch(index)

    kind._next_index, kind._next_data = note_index, take_or_read


@functools.cache
def allow_reading_ahead(on_read: Callable[[Any], None]) -> None:
    """From now on, `give_next` works, and `on_read` is told of each iterator that gives a batch."""

    def taking_what_was_read(next_data: Any) -> Any:
        def take_or_read(iterator: Any) -> Any:
            on_read(iterator)
            given, take = vars(iterator).pop("perfadvisor_ahead", (None, None))
            # A loader with persistent workers starts a new epoch on the same iterator.
            return take() if given == iterator._num_yielded else next_data(iterator)

        return take_or_read

    kind: Any
    for kind in dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter:
        kind._next_data = taking_what_was_read(kind._next_data)


@functools.cache
def finish_batches(finish: Callable[[Any], Any]) -> None:
    """From now on, every loader passes each batch through `finish`, in the script's own process."""
    kind: Any
    for kind in dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter:
        kind._next_data = lambda iterator, read=kind._next_data: finish(read(iterator))


def next_batch_of(iterator: Any) -> Callable[[], Any] | None:
    """A function that reads it, unless it has been read ahead already."""
    return None if "perfadvisor_ahead" in vars(iterator) else iterator._next_data


def give_next(iterator: Any, take: Callable[[], Any]) -> None:
    """`take` returns the batch that was read ahead, or raises what reading it raised."""
    iterator.perfadvisor_ahead = iterator._num_yielded, take


def around_checkpoints(around: Callable[[], Any], bypass: bool) -> Callable[[], None]:
    """Enters the context `around()` for each checkpointed region. Returns what undoes that.

    Scripts import `checkpoint` by name, so it is the two functions behind it that are replaced.
    """
    module: Any = checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(module, f"{name}_impl")
    region, reentrant = getattr(module, name), module.CheckpointFunction

    def our_region(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around():
            yield from [None] if bypass else region(*args, **kwargs)

    class Ours(reentrant):  # type: ignore[valid-type,misc]
        @staticmethod
        def apply(function: Any, keeps_draws: bool, *args: Any) -> Any:
            with around():
                return function(*args) if bypass else reentrant.apply(function, keeps_draws, *args)

    vars(module).update({name: our_region, "CheckpointFunction": Ours})
    return lambda: vars(module).update({name: region, "CheckpointFunction": reentrant})


def uncompiled() -> Any:
    """A context in which compiled code runs as it was written. torch 2.4 and 2.5 have none."""
    may_compile = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if may_compile else contextlib.nullcontext()


def count_writes(tensor: Tensor) -> int:
    return int(tensor._version)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dictionary: a change to it replaces a buffer."""
    return module._buffers


def unscales(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def let_unscale(optimizer: Any, itself: bool = True) -> None:
    """As the constructor does for fused=True: GradScaler then needs no host synchronisation."""
    optimizer._step_supports_amp_scaling = itself


@contextlib.contextmanager
def around_step(optimizer: Any) -> Iterator[None]:
    """Calls its hooks, for a step that is taken without `optimizer.step`."""
    for hook in optimizer._optimizer_step_pre_hooks.values():
        hook(optimizer, (optimizer,), {})
    yield
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})


def never_time_out() -> None:
    """For a worker that is frozen, or waits, while its rival compiles.

    NCCL's watchdog looks at the host's clock before it asks whether a collective has finished.
    """
    c10d: Any = torch.distributed.distributed_c10d
    make_group, week = c10d._new_process_group_helper, datetime.timedelta(days=7)

    @functools.wraps(make_group)
    def make_patient_group(*args: Any, **kwargs: Any) -> Any:
        return make_group(*args, **kwargs | {"timeout": week})

    c10d._new_process_group_helper = make_patient_group
    c10d._get_default_timeout = lambda backend: week  # for a mesh's groups, which are split off


def local(tensor: Tensor) -> Tensor:
    """This rank's own part of a DTensor, without a copy. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_distributed_type(kind: type) -> bool:
    return any(each.__name__ == "DTensor" for each in kind.__mro__)


def sharding_of(models: Iterable[nn.Module]) -> str | None:
    layers = [layer for model in models for layer in model.modules()]
    if any(map(is_sharded, layers)):
        return "FSDP2"
    if any(hasattr(type(layer), "summon_full_params") for layer in layers):
        return "FSDP1"
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return "DTensor" if any(local(each) is not each for each in weights) else None


def is_sharded(module: nn.Module) -> bool:
    """By FSDP2's `fully_shard`."""
    return hasattr(type(module), "_get_fsdp_state")


def unsharded_class(module: nn.Module) -> type:
    """FSDP2 gives a module a class of its own."""
    return type(module).__mro__[2 if is_sharded(module) else 0]


def shard_groups(modules: Iterable[Any]) -> list[Any]:
    """FSDP2's. Each has `mp_policy`, `reduce_grads` and `post_forward_mesh_info`."""
    states = [module._get_fsdp_state() for module in modules if is_sharded(module)]
    groups = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for each in groups for group in each if group is not None]


def prefetches_by_hand(module: Any) -> bool:
    return bool(module._get_fsdp_state()._states_to_forward_prefetch)


def reduce_held_gradients(module: Any) -> None:
    """Of an FSDP2 root whose last backward pass was told not to."""
    module.set_requires_gradient_sync(True)
    if (state := module._get_fsdp_state())._is_root:
        state._root_post_backward_final_callback()


def drop_held_gradients(modules: Iterable[Any]) -> None:
    """They are on FSDP2's whole weights, which `zero_grad` does not know."""
    for weight in (each for group in shard_groups(modules) for each in group.fsdp_params):
        weight.unsharded_accumulated_grad = None
        if hasattr(weight, "_unsharded_param"):
            weight._unsharded_param.grad = None


def every_sharded_module() -> list[Any]:
    known = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ()
    )
    return list(filter(is_sharded, known))


def before_gradients_are_read(first: Callable[[], object]) -> None:
    """By torch's own clipping and unscaling."""

    def wrapped(function: Any) -> Any:
        return functools.wraps(function)(lambda *a, **k: (first(), function(*a, **k))[1])

    for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"):
        if function := getattr(nn.utils, name, None):
            for module, _ in holders_of(name, function):
                setattr(module, name, wrapped(function))
    torch.amp.GradScaler.unscale_ = wrapped(torch.amp.GradScaler.unscale_)  # type: ignore[method-assign]


#: Where `fully_shard` is defined.
SHARDING_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"


def communication_hooks(replica: Any) -> list[Callable[..., Any]]:
    return [hook for hook, _ in replica._comm_hooks]


def wrap_buffer_sync(replica: Any, around: Callable[[Callable[[], None]], None]) -> None:
    send = replica._sync_buffers
    replica._sync_buffers = lambda: around(send)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper that `torch.compile` made."""
    return module._modules.get("_orig_mod") if hasattr(module._modules, "get") else None


def call_directly(module: nn.Module) -> Callable[..., Any]:
    """What `Module.__call__` calls. Packing the arguments once less is what makes it quicker."""
    return module._compiled_call_impl or module._call_impl


def compiled_call(module: nn.Module) -> Any:
    """What `module.compile()` left, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Any) -> None:
    module._compiled_call_impl = call


def compile_in_place(model: nn.Module, **how: Any) -> None:
    """In place, so that the keys of a checkpoint stay as they are."""
    config = _dynamo("config")
    # Without this, torch 2.11 compiles nothing of a model that is a plain Sequential.
    is_torchs = type(model).forward.__module__.startswith("torch.nn")
    with config.patch({"wrap_top_frame": is_torchs} if hasattr(config, "wrap_top_frame") else {}):
        nn.Module.compile(model, **how)  # a subclass may have one that wraps its layers


def name_of(function: Any) -> str:
    return str(function.__name__)


# As `torch.compiler.assume_constant_result` would, which imports the whole compiler.
name_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compilers_error(error: BaseException) -> bool:
    return isinstance(error, _dynamo("exc").TorchDynamoException) or (
        type(error).__name__ == "InductorError"
    )


def backward_keeps_graph() -> bool:
    """Inside a backward pass: whether it has `retain_graph`. torch 2.4 does not say."""
    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def silence_compiled_backward(node: Any) -> None:
    """If `node` is that of a compiled graph, it gives no gradients from now on."""
    if type(node).__name__ == "CompiledFunctionBackward":
        nothing = (None,) * len(node.needs_input_grad)
        node.apply = node.apply_boxed = lambda *_: nothing


def count_hooks(model: nn.Module) -> int:
    """Those of its layers. Compiled code does not notice one that is added later."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return sum(len(getattr(layer, kind)) for layer in model.modules() for kind in kinds)


def forward_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The layer's own dictionaries: of those before its pass, and of those after it."""
    return layer._forward_pre_hooks, layer._forward_hooks


def call_uncompiled(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def stored_values(tensor: Tensor) -> Tensor:
    """Without a copy, also of a sparse tensor that is not coalesced, or of a DTensor."""
    return tensor._values() if tensor.is_sparse else local(tensor)


def unscale_and_check(gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    """Multiplies gradients of one device and type. `found` becomes 1 if any is not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, factor)


def wrapped_by_compile() -> list[nn.Module]:
    wrapper = _dynamo("eval_frame").OptimizedModule
    return [each._orig_mod for each in gc.get_objects() if type(each) is wrapper]


def has_compiled() -> bool:
    """Whether dynamo has made any graph. Asking does not import it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def compile_figures() -> tuple[float, int, int]:
    """The seconds spent compiling, the recompiles, and the graph breaks."""
    utils = _dynamo("utils")
    metrics = utils.get_compilation_metrics()
    # A frame's compilations are numbered FRAME/0, FRAME/1 and so on.
    compilations = {str(each.compile_id) for each in metrics if each.compile_id}
    recompiles = sum(not name.endswith("/0") for name in compilations)
    spent = utils.calculate_time_spent()  # which has no total in torch 2.4
    seconds = spent.get("total_wall_time", spent.get("entire_frame_compile", 0.0))
    return seconds, recompiles, sum(utils.counters["graph_break"].values())


def record_operators(is_on: bool) -> None:
    """Whether a running profiler is told of this thread's operators."""
    torch.autograd._enable_record_function(is_on)  # type: ignore[attr-defined]


def is_profiled() -> bool:
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


def graph_breaks() -> list[tuple[str, list[Any]]]:
    """The reason and the frames of each. Asking does not import dynamo."""
    reasons = getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ())
    return [(str(each.reason), list(each.user_stack)) for each in reasons]


def replays_cuda_graphs(device: torch.device) -> bool:
    """With DDP and batch norm, reduce-overhead can skip its graphs without a word."""
    from torch._inductor.cudagraph_trees import get_manager

    graphs = get_manager(device.index or 0, create_if_none_exists=False)
    return graphs is not None and not _dynamo("utils").counters["inductor"]["cudagraph_skips"]


def hide_from_compile(codes: Iterable[CodeType]) -> None:
    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        for code in codes:
            frames.skip_code(code)


def compile_with_eager_rng() -> None:
    """Compiled code then draws its random numbers as uncompiled code does."""
    importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
