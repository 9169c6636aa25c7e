"""Runs the epochs on one rank. Every rank must take the same path through this code."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from perfadvisor.protocol import Sendable
from perfadvisor.results.training import Epoch
from perfadvisor.trainer import checkpoints, state
from perfadvisor.trainer.logs import Logs
from perfadvisor.trainer.messages import Score, Stepped, TrainTarget
from perfadvisor.trainer.out_folder import OutFolder
from perfadvisor.trainer.progress import Progress, Sums, Timing, finite
from perfadvisor.trainer.schedule import learning_rate
from perfadvisor.trainer.validation import validate
from perfadvisor.worker.plugin import PluginError
from perfadvisor.worker.repeatable import seed_step
from perfadvisor.workload.peers import Peers
from perfadvisor.workload.trainer import Trainer

_SECONDS_BETWEEN_REPORTS = 0.25


class Loop:
    def __init__(
        self,
        target: TrainTarget,
        trainer: Trainer,
        peers: Peers,
        progress: Progress,
        send_event: Callable[[Sendable], None],
        stop_file: Path,
    ) -> None:
        self.target, self.trainer, self.peers, self.progress = target, trainer, peers, progress
        plan = target.plan
        self.config, self.folder = trainer.config, OutFolder(Path(plan.out))
        self.last_step = plan.steps or self.config.max_epochs * trainer.steps_per_epoch
        self.stopped = False
        self.rng_seed = self.config.seed
        self.after_step: Callable[[torch.Tensor], None] = lambda loss: None
        self._send_event, self._stop_file = send_event, stop_file
        self._logs = Logs(self.folder.path, trainer, progress.history) if peers.rank == 0 else None
        # The loss and correct count stay on the device: reading them would make the host wait.
        self._sums = torch.zeros(2, dtype=torch.float64, device=trainer.device)
        self._samples = self._steps = 0
        self._is_warm = False
        self._saved_at = None if plan.resume_from else trainer.steps_done
        self._updated_at = self._stepping_since = self._reported_at = time.perf_counter()

    def run(self) -> None:
        trainer, history = self.trainer, self.progress.history
        trainer.keep_last = True
        # Save at once after --resume-from, so that the same command then resumes from this folder.
        if self._saved_at is None:
            self._save()
        while not self.stopped:
            epoch_end = (len(history) + 1) * trainer.steps_per_epoch
            if trainer.steps_done >= epoch_end:
                self._finish_epoch()
            elif trainer.steps_done < self.last_step:
                with self._profiled(len(history) + 1):
                    self._train_until(min(epoch_end, self.last_step))
            else:
                break
        if self._saved_at != trainer.steps_done:
            self._save()

    def validate(self) -> Score | None:
        with self.trainer.phases.ranges.around_steps("validation"):
            return validate(
                self.trainer, self.peers, Path(self.target.data.folder), self._must_stop
            )

    def _must_stop(self) -> bool:
        self.stopped = self.peers.any(self._stop_file.exists())
        return self.stopped

    @contextlib.contextmanager
    def _profiled(self, epoch: int) -> Iterator[None]:
        phases, config = self.trainer.phases, self.config
        if not (config.enable_profiling and epoch == config.profiling_epoch_start):
            yield
            return
        phases.ranges.synchronize = phases.clock.synchronize
        with phases.ranges.around_steps("PROFILE"):
            yield
        phases.ranges.synchronize = None

    def _train_until(self, end: int) -> None:
        trainer = self.trainer
        self._stepping_since = time.perf_counter()
        while trainer.steps_done < end and not self._must_stop():
            loss = self._step()
            self.after_step(loss)
            self._report(loss)
            if not self._is_warm:
                self._update_progress()
            # At an epoch's end, the checkpoint follows the validation.
            if trainer.steps_done % self.config.checkpoint_every == 0 and trainer.steps_done < end:
                self._save()
        self._update_progress()

    def _learning_rate(self, step: int) -> float:
        return learning_rate(
            self.config, step / self.trainer.steps_per_epoch, self.progress.history
        )

    def _step(self) -> torch.Tensor:
        trainer, step = self.trainer, self.trainer.steps_done
        trainer.set_learning_rate(self._learning_rate(step))
        # Seeding from the step number means that no generator's state needs saving.
        seed_step(self.rng_seed, self.peers.rank, step, trainer.device)
        loss = trainer.step()
        assert trainer.last is not None
        _, outputs, labels = trainer.last
        self._sums[0].add_(loss, alpha=len(labels))
        self._sums[1].add_((outputs.argmax(1) == labels).sum())
        self._samples += len(labels)
        self._steps += 1
        return loss

    def _report(self, loss: torch.Tensor) -> None:
        steps, now = self.trainer.steps_done, time.perf_counter()
        logged = self.config.log_to_screen and steps % self.config.log_freq == 0
        if self.peers.rank == 0 and (logged or now > self._reported_at + _SECONDS_BETWEEN_REPORTS):
            self._reported_at = now
            value = float(loss) if logged else None
            self._send_event(Stepped(steps, time.perf_counter(), value))

    def _update_progress(self) -> None:
        """Add what all ranks did since the last call to `progress`."""
        progress = self.progress
        rank_sums = [*self._sums.tolist(), self._samples]
        loss, correct, samples = map(sum, zip(*self.peers.gather(rank_sums), strict=True))
        now = time.perf_counter()
        progress.sums.loss += loss
        progress.sums.correct += correct
        progress.sums.samples += samples
        progress.seconds += now - self._updated_at
        if self._steps and self._is_warm:
            progress.timing.steps += self._steps
            progress.timing.samples += samples
            progress.timing.seconds += now - self._stepping_since
        elif self._steps:  # a process's first step compiles and tunes, so it is not timed
            self._is_warm = True
            setting = self.target.optimizations, self.peers.ranks
            if (progress.timing.optimizations, progress.timing.ranks) != setting:
                progress.timing = Timing(optimizations=setting[0], ranks=setting[1])
        self._sums.zero_()
        self._samples = self._steps = 0
        self._updated_at = self._stepping_since = now

    def _finish_epoch(self) -> None:
        progress, config, steps = self.progress, self.config, self.trainer.steps_done
        number = len(progress.history) + 1
        is_due = number % config.valid_every == 0 or number == config.max_epochs
        score = self.validate() if is_due else None
        if self.stopped:
            return  # the next run validates again
        self._update_progress()
        epoch = Epoch(
            epoch=number,
            steps=steps,
            lr=self._learning_rate(steps - 1),
            train_loss=finite(progress.sums.loss / progress.sums.samples),
            train_top1=progress.sums.correct / progress.sums.samples,
            valid_loss=score.loss if score else None,
            valid_top1=score.top1 if score else None,
            valid_samples=score.samples if score else None,
            seconds=progress.seconds,
        )
        progress.history.append(epoch)
        progress.sums = Sums()
        if score:
            ranked = sorted(
                [*progress.best, number], key=lambda n: -(progress.history[n - 1].valid_top1 or 0)
            )
            progress.best = ranked[: checkpoints.KEEP_BEST]
        if self._logs:
            self._logs.epoch_ended(progress.history)
        self._save()
        self._send_event(epoch)

    def _plugin_states(self) -> dict[str, list[Any]]:
        stack, states = self.trainer.stack, {}
        for plugin in stack.plugins:
            if (saved := plugin.call("save_state", training=stack.training)) is not None:
                name = plugin.metadata().name
                try:
                    saved = checkpoints.decode(checkpoints.encode(saved))
                except Exception:
                    raise PluginError(
                        f"the saved state of {name} may hold only tensors, numbers, text, lists "
                        "and dicts"
                    ) from None
                states[name] = self.peers.gather(saved)
        return states

    def _save(self) -> None:
        if not self.config.save_checkpoint:
            return
        self._update_progress()
        trainer, progress = self.trainer, self.progress
        plugins = self._plugin_states()
        if self.peers.rank == 0:
            checkpoint = {
                "steps": trainer.steps_done,
                "steps_per_epoch": trainer.steps_per_epoch,
                "settings": self.target.identity(),
                "course": progress.model_dump(),
                "plugins": plugins,
                **state.capture(trainer),
            }
            best = [progress.history[number - 1].steps for number in progress.best]
            checkpoints.write(self.folder, checkpoint, best)
        self._saved_at, self._stepping_since = trainer.steps_done, time.perf_counter()
