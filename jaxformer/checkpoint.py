"""Saving and restoring with orbax. A checkpoint is a folder with the items `params`, `optimizer` and `progress`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from jaxformer.errors import InputError, RunError


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a folder, oldest first. A save under way has another name until it is complete."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit() and path.is_dir())


def read_progress(folder: Path, step: int) -> dict[str, Any]:
    """The JSON that was saved with a step."""
    try:
        return json.loads((folder / str(step) / "progress" / "metadata").read_text())
    except (OSError, ValueError) as error:
        raise InputError(f"the checkpoint {folder / str(step)} is damaged: {error}") from error


def restore(folder: Path, step: int, item: str, like: Any, sharding: jax.sharding.Sharding) -> Any:
    """One item of a checkpoint, placed at `sharding`. It must have the shapes of `like`, unless that is None."""
    path = epath.Path((folder / str(step) / item).resolve())
    try:
        with contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
            like = reader.metadata(path).tree if like is None else like
            target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like)
            return reader.restore(path, args=ocp.args.StandardRestore(target))
    except Exception as error:  # orbax and tensorstore raise many kinds
        raise InputError(f"the checkpoint {path.parent} is damaged, or not of this model: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


class Saver:
    """Writes checkpoints in the background, and keeps the newest `keep` and the one with the best validation loss."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder

        def merit(metrics: dict[str, float]) -> float:
            return -metrics.get("valid_loss", float("inf"))

        # `best_fn` makes orbax store the metrics. Alone, it would also delete the newest checkpoints.
        kept = policies.AnyPreservationPolicy([policies.LatestN(n=keep), policies.BestN(get_metric_fn=merit, n=1)])
        options = ocp.CheckpointManagerOptions(best_fn=merit, preservation_policy=kept, cleanup_tmp_directories=True)
        with self._reporting():
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(f"cannot save a checkpoint in {self.folder}: {_gist(error)}") from error

    def save(self, step: int, params: Any, optimizer: Any, progress: dict[str, Any], best_loss: float | None) -> None:
        """Start a save. The arrays are copied before this returns. `best_loss` is given if this step is the best."""
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(params),
            optimizer=ocp.args.StandardSave(optimizer),
            progress=ocp.args.JsonSave(progress),
        )
        with self._reporting():
            metrics = {} if best_loss is None else {"valid_loss": best_loss}
            self._manager.save(step, args=items, metrics=metrics, force=True)

    def close(self) -> None:
        """Wait until all is on disk. A background save's failure surfaces here or at the next save."""
        with self._reporting():
            self._manager.wait_until_finished()
            self._manager.close()
