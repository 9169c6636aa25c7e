"""Chooses the checkpoint to start from, and restores every rank to its state."""

from collections.abc import Callable
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.trainer import checkpoints, state
from perfadvisor.trainer.checkpoints import Checkpoint
from perfadvisor.trainer.messages import TrainTarget
from perfadvisor.trainer.out_folder import OutFolder, describe_changes
from perfadvisor.trainer.progress import Progress, Sums
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.trainer import Trainer

Notice = Callable[[str], None]
_MAY_DIFFER_BY_MACHINE = {"data", "data_path", "workers", "log_to_screen", "log_to_tensorboard"}


def _choose(target: TrainTarget, trainer: Trainer, notice: Notice) -> Checkpoint | None:
    folder, origin = OutFolder(Path(target.plan.out)), target.plan.resume_from
    settings = target.identity()
    if origin and not folder.has_started_from(origin):
        try:
            path, checkpoint = Path(origin), checkpoints.read(Path(origin))
        except checkpoints.Damaged as error:
            raise BadInput(f"cannot resume from {origin}: {error}. Give another file.") from None
        # Restore before any file is moved, since the checkpoint may not fit the model.
        state.restore(trainer, checkpoint)
        if changes := describe_changes(checkpoint["settings"], settings):
            notice(f"The checkpoint has other settings: {changes}.")
        if backup := folder.set_aside():
            notice(f"Moved the earlier files in {folder.path} to {backup}.")
    elif newest := checkpoints.newest_intact(folder, notice):
        path, checkpoint = newest
        folder.require_same(checkpoint["settings"], settings)
    else:
        if (folder.path / "result.json").exists():
            notice(f"{folder.path} has no checkpoint: starting again, and replacing its metrics.")
        folder.claim(settings, origin)
        return None
    folder.claim(settings, origin)
    notice(f"Resuming at step {checkpoint['steps']:,}, from {path}.")
    return checkpoint


def resume(target: TrainTarget, trainer: Trainer, peers: Peers, notice: Notice) -> Progress:
    """Restore the checkpoint, if there is one, and return the progress so far.

    Only the first rank reads the folder, so the machines need no shared file system.
    """
    settings = (
        trainer.config.model_dump(mode="json", exclude=_MAY_DIFFER_BY_MACHINE) | target.identity()
    )
    settings |= {"--steps": target.plan.steps, "--opt": target.optimizations}
    for rank, other_settings in enumerate(peers.gather(settings)):
        if changes := describe_changes(other_settings, settings):
            raise BadInput(f"rank {rank} has other settings ({changes}). Give all ranks the same.")
    chosen: Checkpoint | BadInput | None = None
    try:
        chosen = _choose(target, trainer, notice) if peers.rank == 0 else None
    except BadInput as refusal:
        chosen = refusal
    checkpoint = peers.from_first(chosen)
    if isinstance(checkpoint, BadInput):
        raise checkpoint
    if checkpoint is None:
        return Progress()
    if peers.ranks > 2:
        # DDP regroups its buckets after the first step, and a sum over three or more ranks depends
        # on their order. A throwaway step gives the buckets of an uninterrupted run.
        trainer.step()
    state.restore(trainer, checkpoint)
    for plugin in trainer.stack.plugins:
        if states := checkpoint["plugins"].get(plugin.metadata().name):
            rank_state = states[peers.rank % len(states)]
            plugin.call("load_state", state=rank_state, training=trainer.stack.training)
    progress = Progress(**checkpoint["course"])
    trainer.go_to(checkpoint["steps"])
    if checkpoint["steps_per_epoch"] != trainer.steps_per_epoch:
        notice(f"The epoch length has changed, so epoch {len(progress.history) + 1} starts again.")
        trainer.go_to(len(progress.history) * trainer.steps_per_epoch)
        progress.sums = Sums()
    if progress.timing.optimizations != target.optimizations:
        before = ", ".join(progress.timing.optimizations) or "no optimizations"
        notice(f"The earlier steps ran with {before}.")
    folder = OutFolder(Path(target.plan.out))
    progress.best = [
        epoch
        for epoch in progress.best
        if folder.file_for(progress.history[epoch - 1].steps, "best").exists()
    ]
    return progress
