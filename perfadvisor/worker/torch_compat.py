"""Wraps every private torch name that we use, and all that differs between torch 2.4 and 2.14."""

from __future__ import annotations

import collections
import contextlib
import datetime
import functools
import gc
import importlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils.data import IterableDataset, dataloader
from torch.utils.data._utils import fetch

from perfadvisor.patching import holders_of
from perfadvisor.worker.process import is_user_file

#: The base class of all of torch's batch norm layers.
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
LoaderIterator = dataloader._BaseDataLoaderIter
MAKE_ITERATOR = "_get_iterator"
#: The method of a module with which `nn.DataParallel` copies it for each GPU.
REPLICATE = "_replicate_for_data_parallel"
IndexFetcher, StreamFetcher = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
DispatchMode = _python_dispatch.TorchDispatchMode
#: Every torch profiler starts through these methods.
PROFILER_STARTS = [(torch.autograd.profiler.profile, n) for n in ("_prepare_trace", "_start_trace")]
MODULE_CALL = nn.Module._call_impl.__code__
CAST = torch.ops.aten._to_copy.default
#: The view through which a tensor made from a list or an array first reaches the dispatcher.
WRAP_ARRAY = torch.ops.aten.lift_fresh.default


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source tensor into its target, with as few kernels as possible."""
    torch._foreach_copy_(targets, sources)


def foreach_mul_(tensors: list[Tensor], factor: Any) -> None:
    """Multiply each tensor by `factor` in place, with as few kernels as possible."""
    torch._foreach_mul_(tensors, factor)


def foreach_mul(tensors: list[Tensor], factor: float) -> Sequence[Tensor]:
    """Return each tensor times `factor` as a new tensor, with as few kernels as possible."""
    return torch._foreach_mul(tensors, factor)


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
    """Return the GPU's UUID as NVML spells it.

    torch 2.4 has no UUID. The index then stands in, which is unique within one process.
    """
    return f"GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"


def take_memory_snapshot() -> Any:
    """Return the CUDA allocator's state and its history since the last call, and record anew."""
    memory: Any = torch.cuda.memory
    snapshot = memory._snapshot()
    memory._record_memory_history(None)  # this clears the history in every release
    memory._record_memory_history("all", context="alloc", stacks="python", max_entries=10**6)
    return snapshot


def innermost_dispatch_mode() -> Any:
    return _python_dispatch._get_current_dispatch_mode()


def current_user_line() -> str:
    """Return "file:line" of the innermost running line in the user's code or a library's model."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    places = [frame for frame in frames if is_user_file(frame[0]) or "/models/" in frame[0]]
    return f"{places[0][0].rpartition('/')[2]}:{places[0][1]}" if places else ""


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def shut_down_loader_workers(loader: Any) -> None:
    """Release a DataLoader's persistent workers, which ends them once no iterator is in use."""
    loader._iterator = None


@contextlib.contextmanager
def emptying_loader_queues() -> Iterator[None]:
    """Make each loader request no new batch until it has handed out all its prefetched ones."""
    iterator_class: Any = dataloader._MultiProcessingDataLoaderIter
    ask_for_batch = iterator_class._try_put_index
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
        # A task holds its worker's id and, once that has arrived, its batch. The worker of an
        # iterable data set may have ended.
        tasks = iterator._task_info.values()
        if not any(len(task) > 1 or iterator._workers_status[task[0]] for task in tasks):
            catch_up(iterator)

    iterator_class._try_put_index = hold_back
    try:
        yield
    finally:
        iterator_class._try_put_index = ask_for_batch
        for iterator in owed:
            catch_up(iterator)


@functools.cache
def allow_bypassing_workers(bypasses: Callable[[Any], bool]) -> None:
    """Make loaders re-read each batch in the main process whenever `bypasses(dataset)` is true.

    The batch that the workers made is then discarded. This lasts for the rest of the process.
    """
    iterator_class: Any = dataloader._MultiProcessingDataLoaderIter
    next_index, next_data = iterator_class._next_index, iterator_class._next_data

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

    iterator_class._next_index, iterator_class._next_data = note_index, take_or_read


@functools.cache
def allow_reading_ahead(on_read: Callable[[Any], None]) -> None:
    """Enable `set_next_batch` on all loaders, and call `on_read(iterator)` before each batch.

    This lasts for the rest of the process.
    """

    def with_read_ahead(next_data: Any) -> Any:
        def take_or_read(iterator: Any) -> Any:
            on_read(iterator)
            position, take = vars(iterator).pop("perfadvisor_ahead", (None, None))
            # A loader with persistent workers starts a new epoch on the same iterator.
            return take() if position == iterator._num_yielded else next_data(iterator)

        return take_or_read

    iterator_class: Any
    for iterator_class in (
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    ):
        iterator_class._next_data = with_read_ahead(iterator_class._next_data)


@functools.cache
def postprocess_batches(finish: Callable[[Any], Any]) -> None:
    """Pass every loader's batches through `finish`, in the main process, from now on."""
    iterator_class: Any
    for iterator_class in (
        dataloader._SingleProcessDataLoaderIter,
        dataloader._MultiProcessingDataLoaderIter,
    ):
        iterator_class._next_data = lambda iterator, read=iterator_class._next_data: finish(
            read(iterator)
        )


def change_indices(change: Callable[[Any, int, Any], Any]) -> None:
    """Pass each batch's indices through `change(dataset, number, indices)`, from now on.

    `number` counts the batches of an epoch from 0. Loaders that do not batch indices are skipped.
    """
    iterator_class: Any = LoaderIterator
    next_index = iterator_class._next_index

    def changed(iterator: Any) -> Any:
        indices = next_index(iterator)
        if not iterator._auto_collation or isinstance(iterator._dataset, IterableDataset):
            return indices
        number = getattr(iterator, "_send_idx", iterator._num_yielded)
        return change(iterator._dataset, number, indices)

    iterator_class._next_index = changed


@functools.cache
def substitute_datasets(
    before_epoch: Callable[[Any], None], substitute: Callable[[Any], Any]
) -> None:
    """Make every loader read from `substitute(dataset)`, which the script never sees.

    `before_epoch(loader)` is called in the main process, before the loader's workers are forked.
    This lasts for the rest of the process.
    """
    iterator_class: Any = LoaderIterator
    fetcher_class: Any = IndexFetcher
    start, restart, make_fetcher = (
        iterator_class.__init__,
        iterator_class._reset,
        IndexFetcher.__init__,
    )

    def start_epoch(iterator: Any, loader: Any) -> None:
        before_epoch(loader)
        start(iterator, loader)

    def restart_epoch(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            before_epoch(loader)
        restart(iterator, loader, first_iter)

    iterator_class.__init__, iterator_class._reset = start_epoch, restart_epoch
    fetcher_class.__init__ = lambda fetcher, dataset, *rest: make_fetcher(
        fetcher, substitute(dataset), *rest
    )


def reuse_iterator(loader: Any, may_reuse: Callable[[], bool]) -> None:
    """Make `iter(loader)` return its unfinished iterator again whenever `may_reuse()` is true."""
    kept: list[Any] = []
    reference = weakref.ref(loader)

    def get_iterator() -> Any:
        owner: Any = reference()
        if not may_reuse():
            return type(owner)._get_iterator(owner)
        if not kept or kept[0]._num_yielded >= len(kept[0]):
            kept[:] = [type(owner)._get_iterator(owner)]
        return kept[0]

    loader._get_iterator = get_iterator


def next_batch_reader(iterator: Any) -> Callable[[], Any] | None:
    """Return a function that reads the iterator's next batch, or None if that was read ahead."""
    return None if "perfadvisor_ahead" in vars(iterator) else iterator._next_data


def set_next_batch(iterator: Any, take: Callable[[], Any]) -> None:
    """Make the iterator get its next batch from `take()`. This needs `allow_reading_ahead`.

    `take` returns the batch that was read ahead, or raises the error that reading it raised.
    """
    iterator.perfadvisor_ahead = iterator._num_yielded, take


def around_checkpoints(around: Callable[[], Any], bypass: bool) -> Callable[[], None]:
    """Run each activation checkpoint inside the context `around()`, and return an undo function.

    With `bypass`, the regions run without checkpointing. Scripts import `checkpoint` by name, so
    this replaces the two implementations behind it.
    """
    module: Any = checkpoint
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(module, f"{name}_impl"):
        name += "_impl"
    region, reentrant = getattr(module, name), module.CheckpointFunction

    def wrapped_region(*args: Any, **kwargs: Any) -> Iterator[None]:
        with around():
            yield from [None] if bypass else region(*args, **kwargs)

    class WrappedCheckpoint(reentrant):  # type: ignore[valid-type,misc]
        @staticmethod
        def apply(function: Any, preserve_rng: bool, *args: Any) -> Any:
            with around():
                return function(*args) if bypass else reentrant.apply(function, preserve_rng, *args)

    vars(module).update({name: wrapped_region, "CheckpointFunction": WrappedCheckpoint})
    return lambda: vars(module).update({name: region, "CheckpointFunction": reentrant})


def uncompiled() -> Any:
    """Return a context in which compiled code runs eagerly. It does nothing before torch 2.6."""
    may_compile = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if may_compile else contextlib.nullcontext()


def count_writes(tensor: Tensor) -> int:
    """Return the tensor's version counter, which goes up with each in-place write."""
    return int(tensor._version)


def is_view(tensor: Tensor) -> bool:
    """Return whether the tensor is a view of another tensor."""
    return tensor._base is not None


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dictionary of buffers. Assigning to it replaces a buffer."""
    return module._buffers


def unscales(optimizer: Any) -> bool:
    """Return whether the optimizer unscales gradients itself, instead of GradScaler."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def set_unscales(optimizer: Any, enabled: bool = True) -> None:
    """Set whether the optimizer unscales gradients itself, as `fused=True` does.

    If it does, GradScaler needs no host synchronisation.
    """
    optimizer._step_supports_amp_scaling = enabled


@contextlib.contextmanager
def run_step_hooks(optimizer: Any) -> Iterator[None]:
    """Run the optimizer's step hooks around a step that is taken without `optimizer.step`."""
    for hook in optimizer._optimizer_step_pre_hooks.values():
        hook(optimizer, (optimizer,), {})
    yield
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})


def never_time_out() -> None:
    """Give process groups a timeout of a week.

    A worker may be frozen or waiting while the other worker of a benchmark compiles, and NCCL's
    watchdog checks the host's clock before it asks whether a collective has finished.
    """
    c10d: Any = torch.distributed.distributed_c10d
    make_group, week = c10d._new_process_group_helper, datetime.timedelta(days=7)

    @functools.wraps(make_group)
    def make_patient_group(*args: Any, **kwargs: Any) -> Any:
        return make_group(*args, **kwargs | {"timeout": week})

    c10d._new_process_group_helper = make_patient_group
    c10d._get_default_timeout = lambda backend: week  # for groups that a mesh splits off


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor without a copy, and any other tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def is_distributed_type(kind: type) -> bool:
    return any(base.__name__ == "DTensor" for base in kind.__mro__)


def sharding_of(models: Iterable[nn.Module]) -> str | None:
    """Return how the models are sharded: "FSDP2", "FSDP1", "DTensor", or None if they are not."""
    layers = [layer for model in models for layer in model.modules()]
    if any(map(is_sharded, layers)):
        return "FSDP2"
    if any(hasattr(type(layer), "summon_full_params") for layer in layers):
        return "FSDP1"
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return "DTensor" if any(local(weight) is not weight for weight in weights) else None


def is_sharded(module: nn.Module) -> bool:
    """Return whether FSDP2's `fully_shard` was applied to this module."""
    return hasattr(type(module), "_get_fsdp_state")


def unsharded_class(module: nn.Module) -> type:
    """Return the module's class as it was before FSDP2 replaced it with a subclass."""
    return type(module).__mro__[2 if is_sharded(module) else 0]


def fsdp_param_groups(modules: Iterable[Any]) -> list[Any]:
    """Return the FSDP2 parameter groups of these modules.

    Each group has `mp_policy`, `reduce_grads` and `post_forward_mesh_info`.
    """
    states = [module._get_fsdp_state() for module in modules if is_sharded(module)]
    groups = (
        getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states
    )
    return [group for of_module in groups for group in of_module if group is not None]


def has_explicit_prefetch(module: Any) -> bool:
    """Return whether an FSDP2 module has been given explicit modules to prefetch in forward."""
    return bool(module._get_fsdp_state()._states_to_forward_prefetch)


def reduce_unsynced_gradients(module: Any) -> None:
    """Turn an FSDP2 module's gradient sync back on, and reduce the gradients that it held back."""
    module.set_requires_gradient_sync(True)
    if (state := module._get_fsdp_state())._is_root:
        state._root_post_backward_final_callback()


def drop_unsynced_gradients(modules: Iterable[Any]) -> None:
    """Discard the unreduced gradients on FSDP2's unsharded weights, which `zero_grad` misses."""
    for weight in (param for group in fsdp_param_groups(modules) for param in group.fsdp_params):
        weight.unsharded_accumulated_grad = None
        if hasattr(weight, "_unsharded_param"):
            weight._unsharded_param.grad = None


def all_sharded_modules() -> list[Any]:
    """Return every module in this process to which FSDP2's `fully_shard` was applied."""
    known = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ()
    )
    return list(filter(is_sharded, known))


def before_gradients_are_read(callback: Callable[[], object]) -> None:
    """Call `callback()` before torch clips or unscales gradients, from now on."""

    def wrapped(function: Any) -> Any:
        return functools.wraps(function)(lambda *a, **k: (callback(), function(*a, **k))[1])

    for name in ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_"):
        if function := getattr(nn.utils, name, None):
            for module, _ in holders_of(name, function):
                setattr(module, name, wrapped(function))
    torch.amp.GradScaler.unscale_ = wrapped(torch.amp.GradScaler.unscale_)  # type: ignore[method-assign]


#: The module that defines `fully_shard`.
SHARDING_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"


def communication_hooks(replica: Any) -> list[Callable[..., Any]]:
    """Return the communication hooks that are registered on a DistributedDataParallel model."""
    return [hook for hook, _ in replica._comm_hooks]


def wrap_buffer_sync(replica: Any, around: Callable[[Callable[[], None]], None]) -> None:
    send = replica._sync_buffers
    replica._sync_buffers = lambda: around(send)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None if this is no such wrapper."""
    return module._modules.get("_orig_mod") if hasattr(module._modules, "get") else None


def direct_call(module: nn.Module) -> Callable[..., Any]:
    """Return the function that `module(...)` calls, compiled or not. Calling it is a bit faster."""
    return module._compiled_call_impl or module._call_impl


def compiled_call(module: nn.Module) -> Any:
    """Return the compiled function that `module.compile()` installed, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Any) -> None:
    """Set the function that `module(...)` calls instead of its usual one. None restores that."""
    module._compiled_call_impl = call


def compile_in_place(model: nn.Module, **options: Any) -> None:
    """Compile a model in place with `torch.compile`'s options, which keeps its checkpoint keys."""
    config = _dynamo("config")
    # Without this, torch 2.11 compiles nothing of a model that is a plain Sequential.
    has_builtin_forward = type(model).forward.__module__.startswith("torch.nn")
    with config.patch(
        {"wrap_top_frame": has_builtin_forward} if hasattr(config, "wrap_top_frame") else {}
    ):
        nn.Module.compile(model, **options)  # a subclass may override `compile` to wrap its layers


def function_name(function: Any) -> str:
    """Return a function's `__name__`, in a way that `torch.compile` treats as a constant."""
    return str(function.__name__)


# `torch.compiler.assume_constant_result` does the same, but imports the whole compiler.
function_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiler_error(error: BaseException) -> bool:
    """Return whether the error comes from `torch.compile` itself, and not from the model."""
    return isinstance(error, _dynamo("exc").TorchDynamoException) or (
        type(error).__name__ == "InductorError"
    )


def backward_keeps_graph() -> bool:
    """Return whether the running backward pass has `retain_graph`.

    torch 2.4 cannot tell, so there this is always True.
    """
    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return whether the tensor has a backward hook or a post-accumulate-grad hook."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def disable_compiled_backward(node: Any) -> None:
    """Make a compiled graph's autograd node return no gradients. Other nodes are left alone."""
    if type(node).__name__ == "CompiledFunctionBackward":
        nothing = (None,) * len(node.needs_input_grad)
        node.apply = node.apply_boxed = lambda *_: nothing


def count_hooks(model: nn.Module) -> int:
    """Return the number of forward and backward hooks on a model and its layers.

    Compiled code does not notice a hook that is added later, so compare this count to detect one.
    """
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return sum(len(getattr(layer, kind)) for layer in model.modules() for kind in kinds)


def forward_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the layer's own dictionaries of forward pre-hooks and of forward hooks."""
    return layer._forward_pre_hooks, layer._forward_hooks


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    """Return a function that runs the module with its hooks, bypassing `module.compile()`."""
    return module._call_impl


def stored_values(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's values, a DTensor's local shard, or else the tensor, uncopied."""
    return tensor._values() if tensor.is_sparse else local(tensor)


def unscale_and_check(gradients: list[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """Multiply gradients by `factor` in place, and set `found_inf` to 1 if any is not finite.

    The gradients must share one device and one dtype.
    """
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, factor)


def wrapped_by_compile() -> list[nn.Module]:
    wrapper = _dynamo("eval_frame").OptimizedModule
    return [obj._orig_mod for obj in gc.get_objects() if type(obj) is wrapper]


def has_compiled() -> bool:
    """Whether dynamo has compiled any graph. This does not import dynamo."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def compile_stats() -> tuple[float, int, int]:
    """Return the seconds spent compiling, and the numbers of recompiles and of graph breaks."""
    utils = _dynamo("utils")
    metrics = utils.get_compilation_metrics()
    # A frame's compilations are numbered FRAME/0, FRAME/1 and so on.
    compilations = {str(metric.compile_id) for metric in metrics if metric.compile_id}
    recompiles = sum(not name.endswith("/0") for name in compilations)
    spent = utils.calculate_time_spent()  # this has no total in torch 2.4
    seconds = spent.get("total_wall_time", spent.get("entire_frame_compile", 0.0))
    return seconds, recompiles, sum(utils.counters["graph_break"].values())


def record_operators(is_on: bool) -> None:
    """Set whether a running profiler records this thread's operators."""
    torch.autograd._enable_record_function(is_on)  # type: ignore[attr-defined]


def is_profiled() -> bool:
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


def graph_breaks() -> list[tuple[str, list[Any]]]:
    """Return the reason and the frames of each graph break. This does not import dynamo."""
    reasons = getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ())
    return [(str(entry.reason), list(entry.user_stack)) for entry in reasons]


def replays_cuda_graphs(device: torch.device) -> bool:
    """Return whether `torch.compile` uses CUDA graphs on this device, and has skipped none.

    With DDP and batch norm, reduce-overhead mode can silently skip its graphs.
    """
    from torch._inductor.cudagraph_trees import get_manager

    graphs = get_manager(device.index or 0, create_if_none_exists=False)
    return graphs is not None and not _dynamo("utils").counters["inductor"]["cudagraph_skips"]


def hide_from_compile(codes: Iterable[CodeType]) -> None:
    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        for code in codes:
            frames.skip_code(code)


def compile_with_eager_rng() -> None:
    """Make compiled code use the same random numbers as eager code."""
    importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]


@functools.cache
def around_scripting(context: Callable[[nn.Module], Any]) -> None:
    """Make `torch.jit.script(module)` run inside `context(module)`."""
    recursive: Any = torch.jit._recursive
    original = recursive.create_script_module

    def create(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return original(module, *args, **kwargs)

    recursive.create_script_module = create
