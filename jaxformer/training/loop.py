"""`jf.train`: resume or start, then step, log, evaluate and save until done or asked to stop."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxformer import checkpoint, lora
from jaxformer.config import Config
from jaxformer.console import show_progress
from jaxformer.data.tokenizers import Tokenizer
from jaxformer.errors import Interrupted, RunError
from jaxformer.loading import build
from jaxformer.nn.compute import Compute
from jaxformer.optim import schedule
from jaxformer.run_folder import RunFolder
from jaxformer.tasks import Task
from jaxformer.training import start
from jaxformer.training.diagnosis import first_non_finite
from jaxformer.training.dispatch import Dispatcher
from jaxformer.training.experiment import Experiment, set_up
from jaxformer.training.progress import Progress, means
from jaxformer.training.reporting import Reporter
from jaxformer.training.signals import StopRequest
from jaxformer.training.step import State

log = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, Any], Any], object]
MAX_SKIPPED_IN_A_ROW = 5


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """A finished run.

    Attributes:
        model: computes in float32, as after `jf.load`.
        metrics: the latest value of each metric, such as `step`, `train_loss` and `valid_loss`.
        history: every line of metrics.jsonl.
        sample: the task's sample, if this call did any training.
    """

    model: Any
    variables: Any
    tokenizer: Tokenizer | None
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
    sample: str | None


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    model: Any = None,
    task: Task | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    """Train in `workdir`, from its newest checkpoint if it has one.

    Args:
        model: a module, or a function from the resolved `ModelConfig` to one. By default the task's stock model.
        task: by default the one that `config.task` names.
        optimizer: any optax transformation, in place of all of `config.optimizer`.
        callbacks: each is called as `callback(step, metrics, variables)` for every line of metrics.

    Raises:
        InputError: before anything is written.
        RunError: on divergence or a failed save.
        Interrupted: on SIGINT or SIGTERM, after saving.
    """
    show_progress()
    run = RunFolder(os.fspath(workdir))
    with run.locked():
        experiment = set_up(config, run, model, task, optimizer)
        config, task, resumed = experiment.record.config, experiment.steps.task, start.resume(experiment)
        trains = resumed is None or resumed[1].step < config.train.steps
        if resumed is not None and not trains:
            log.info(f"{run.path} has finished its {config.train.steps:,} steps; raise train.steps to go on.")
            state = resumed[0]
        else:
            state = _Loop(experiment, resumed, callbacks).run()

    model = build(experiment.steps.model, config.model, Compute(blockwise_attention=True))
    variables = {"params": lora.merge(jax.device_put(state.params, jax.local_devices()[0]))}
    del state
    history = run.history()
    metrics = {name: value for line in history for name, value in line.items()}
    sample = _sample(experiment, model, variables) if trains and config.train.sample_tokens else None
    return TrainResult(model, variables, task.tokenizer, metrics, history, sample)


def _sample(experiment: Experiment, model: Any, variables: Any) -> str | None:
    try:
        return experiment.steps.task.sample(model, variables)
    except Exception as error:
        if "model" not in experiment.record.custom:
            raise
        log.warning(f"there is no sample, since the custom model could not generate: {error!r}")  # the run is safe
        return None


class _Loop:
    def __init__(
        self, experiment: Experiment, resumed: tuple[State, Progress] | None, callbacks: Sequence[Callback]
    ) -> None:
        self.experiment, self.callbacks = experiment, callbacks
        config = experiment.record.config
        self.config = config.train
        self.rate = None if "optimizer" in experiment.record.custom else schedule(config.optimizer, config.train.steps)
        self.devices = Dispatcher(experiment.steps, experiment.shapes)
        self.devices.require_room()
        state, self.progress = resumed or start.begin(experiment)
        self.devices.state, self.devices.step, self.saved_step = state, self.progress.step, self.progress.step
        model, layout = experiment.steps.model, experiment.layout
        precision = f" in {model.compute.precision}" if hasattr(model, "compute") else ""
        learned, total = optax.tree.size(experiment.steps.trainable(state.params)), optax.tree.size(state.params)
        log.info(
            f"training {f'{learned:,} of ' if learned < total else ''}{total:,} parameters{precision} "
            f"on {layout.size} x {layout.devices[0].device_kind}, into {experiment.run.path}"
        )

    def run(self) -> State:
        try:
            self.experiment.run.create(self.experiment.record, self.experiment.steps.task.tokenizer)
            return self._steps()
        except OSError as error:
            raise RunError(f"reading or writing failed at step {self.progress.step:,}: {error}") from error

    def _steps(self) -> State:
        config, run = self.config, self.experiment.run
        with (
            StopRequest() as stop,
            contextlib.closing(checkpoint.Saver(run.checkpoints, config.keep_checkpoints)) as self.saver,
            contextlib.closing(Reporter(run, self.progress.step, config.steps)) as self.reporter,
        ):
            if self.progress.step == 0 and self.experiment.source is not None:  # what fine-tuning has to beat
                self._report({"step": 0, **means(self._validate(), "valid")})
            periods = config.log_every, config.eval_every, config.checkpoint_every
            while (step := self.devices.step) < config.steps and not stop.signal:
                self.devices.launch(until=min(config.steps, *(step - step % every + every for every in periods)))
                # A log line can be written a call late. The rest needs this step's weights, which the next call reuses.
                waits = periods if self.callbacks else periods[1:]
                self._absorb(wait=any(self._due(self.devices.step, every) for every in waits))
            self._absorb(wait=True)
            self._save()
        if stop.signal and self.progress.step < config.steps:
            log.info(f"stopped after step {self.progress.step:,}; the same command resumes.")
            raise Interrupted(stop.signal)
        return self.devices.state

    def _due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.steps

    def _absorb(self, wait: bool) -> None:
        config, progress = self.config, self.progress
        for sums in self.devices.results(wait):
            progress.add(sums)
            if progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, config.steps):
                raise self._diverged(f"the loss or gradient was not finite {progress.skipped_in_a_row} times in a row")
            if self._due(progress.step, config.log_every) and (line := progress.train_line()):
                if self.rate is not None:
                    line["learning_rate"] = float(self.rate(progress.updates - 1))
                if examples := self.experiment.steps.task.examples_per_epoch:
                    line["epoch"] = progress.step * config.batch_size / examples
                self._report(line)
            if self._due(progress.step, config.eval_every):
                self._report(progress.valid_line(self._validate()))
            if self._due(progress.step, config.checkpoint_every) or progress.best_step == progress.step:
                self._save()
        self.reporter.advance(progress)

    def _validate(self) -> dict[str, float]:
        sums = self.devices.validate()
        if not math.isfinite(sums["loss"]):
            raise self._diverged("the validation loss is not finite")
        return sums

    def _report(self, line: dict[str, Any]) -> None:
        self.reporter.write(line, self.progress)
        if self.callbacks:
            # A copy, because the next call reuses the state's memory and a callback may keep what it is given.
            variables = {"params": jax.tree.map(jnp.copy, self.devices.state.params)}
            for callback in self.callbacks:
                callback(line["step"], dict(line), variables)

    def _save(self) -> None:
        progress = self.progress
        # After a skipped step the weights may be what is wrong, and must not push a good checkpoint out.
        suspect = progress.skipped_in_a_row and not self._due(progress.step, self.config.eval_every)
        if progress.step == self.saved_step or suspect:
            return
        if not all(np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves(self.devices.state.params)):
            raise self._diverged("the weights are not finite")
        best_loss = progress.best_loss if progress.best_step == progress.step else None
        self.saver.save(progress.step, *self.devices.state, dataclasses.asdict(progress), best_loss)
        self.saved_step = progress.step

    def _diverged(self, reason: str) -> RunError:
        steps, step, parts = (
            self.experiment.steps,
            self.progress.step,
            self.experiment.layout.size * self.config.accumulation,
        )
        place = first_non_finite(steps, self.devices.state.params, steps.task.train_batch(max(step - 1, 0)), parts)
        reason += f", first in {place}" if place else ""
        kept = f"The checkpoint of step {self.saved_step:,} is intact" if self.saved_step else "Nothing was saved"
        return RunError(
            f"training diverged at step {step:,}: {reason}. {kept}; "
            "try a lower optimizer.learning_rate, in a new --workdir."
        )
