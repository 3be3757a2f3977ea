"""Weights & Biases and MLflow. A thread of its own talks to them, so that neither a fault nor a wait stops training."""

import importlib.util
import logging
import queue
import re
import threading
import time
import uuid
from typing import Any

from jaxformer.config import Config, flatten
from jaxformer.errors import InputError
from jaxformer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

Line = dict[str, Any]
RETRY_SECONDS, CLOSING_SECONDS = 60.0, 20.0


class _Wandb:
    """Follows WANDB_PROJECT, WANDB_MODE and the client's other variables."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        import wandb

        run.note_tracked("wandb", known := run.tracked().get("wandb") or uuid.uuid4().hex[:16])
        self._run = wandb.init(
            id=known,
            resume="allow",
            reinit="create_new",  # a sweep has several runs at a time
            name=_title(run),
            dir=run.path,
            config=flatten(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", login_timeout=1),
        )
        # The client's own step may not go back, as ours does after a kill.
        self._run.define_metric("*", step_metric="step")

    def send(self, line: Line) -> None:
        self._run.log(line)

    def end(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class _Mlflow:
    """Follows MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        if known := run.tracked().get("mlflow"):
            self._id = known
            client.update_run(known, "RUNNING")
            return
        name = mlflow.environment_variables.MLFLOW_EXPERIMENT_NAME.get() or "jaxformer"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self._id = client.create_run(experiment, run_name=_title(run)).info.run_id
        run.note_tracked("mlflow", self._id)
        client.log_batch(self._id, params=[Param(name, str(value)) for name, value in flatten(config).items()])

    def send(self, line: Line) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        # It takes a name for a path, and allows few signs in it.
        names = {name: re.sub(r"[^\w .-]+", "_", name) for name in line if name != "step"}
        self._client.log_batch(self._id, [Metric(key, line[name], now, line["step"]) for name, key in names.items()])

    def end(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


def _title(run: RunFolder) -> str:
    path = run.path.resolve()
    return f"{path.parent.name}/{path.name}" if path.name.startswith("seed-") else path.name


def require_client(config: Config) -> None:
    """Refuse a tracker whose package is missing."""
    if (name := config.train.tracker) and importlib.util.find_spec(name) is None:
        raise InputError(f"train.tracker={name} needs that package; install jaxformer's `{name}` extra.")


class Tracker:
    """Sends a run's lines in order. Those that it cannot send wait for a later try."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        self._run, self._config, self._name = run, config, config.train.tracker
        self._client: _Wandb | _Mlflow | None = None
        self._inbox: queue.SimpleQueue[Line | None] = queue.SimpleQueue()
        self._waiting: list[Line] = []
        self._finished = False
        self._failed_at: float | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def write(self, line: Line) -> None:
        """Returns at once."""
        self._finished = line["step"] >= self._config.train.steps
        self._inbox.put(line)

    def close(self) -> None:
        """Wait a little for what is left."""
        self._inbox.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive() or self._waiting:
            log.warning(f"{self._name} may lack the last lines; {self._run.metrics} has all.")

    def _work(self) -> None:
        self._flush(last=False)
        while (line := self._inbox.get()) is not None:
            self._waiting.append(line)
            if self._failed_at is None or time.monotonic() > self._failed_at + RETRY_SECONDS:
                self._flush(last=False)
        self._flush(last=True)

    def _flush(self, last: bool) -> None:
        try:
            self._client = self._client or (_Wandb if self._name == "wandb" else _Mlflow)(self._run, self._config)
            while self._waiting:
                self._client.send(self._waiting[0])
                del self._waiting[0]
            if last:
                self._client.end(self._finished)
        except Exception as error:  # each client raises its own kinds
            if self._failed_at is None:
                reason = str(error).strip().partition("\n")[0][:300]
                log.warning(f"{self._name} failed, and training goes on: {type(error).__name__}: {reason}")
            self._failed_at = time.monotonic()
