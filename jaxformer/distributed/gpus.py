"""This machine's NVIDIA GPUs, as its driver and its job scheduler tell of them."""

import logging
import os
import subprocess

from jaxformer.errors import InputError

log = logging.getLogger(__name__)

CUDA_13_DRIVER, CUDA_13_CAPABILITY = 580, 7.5


def installed() -> list[tuple[str, int, float]]:
    """The name, the driver's major version and the compute capability of each."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
        rows = [line.rsplit(",", 2) for line in lines]
        return [(name, int(driver.partition(".")[0]), float(capability)) for name, driver, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def warn_if_idle() -> None:
    """If JAX is about to compute on the CPU beside a GPU, unless the user has asked for that."""
    import jax

    is_meant = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() != "cpu" or is_meant or not (found := installed()):
        return
    name, driver, capability = found[0]
    extra = "cuda" if driver >= CUDA_13_DRIVER and capability >= CUDA_13_CAPABILITY else "cuda12"
    log.warning(
        f"training on the CPU, since JAX cannot see this machine's {name} (driver {driver}). To use it, run "
        f'pip install ".[{extra}]" or make train EXTRAS={extra}. JAX_PLATFORMS=cpu says that the CPU is meant.'
    )


def share_of_process() -> list[int] | None:
    """Under Slurm or Open MPI, this process's equal share of its node's GPUs. JAX alone would give it one."""
    variables = os.environ
    if "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    if "OMPI_MCA_orte_hnp_uri" in variables:
        place, tasks = (int(variables[f"OMPI_COMM_WORLD_LOCAL_{name}"]) for name in ("RANK", "SIZE"))
    elif {"SLURM_LOCALID", "SLURM_NTASKS", "SLURM_STEP_NUM_NODES"} <= variables.keys():
        place = int(variables["SLURM_LOCALID"])
        tasks = -(-int(variables["SLURM_NTASKS"]) // int(variables["SLURM_STEP_NUM_NODES"]))
    else:
        return None
    on_node = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    visible = (on_node or len(installed())) if listed is None else len(list(filter(None, listed.split(","))))
    per_task = variables.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if visible < tasks or visible * tasks == on_node or per_task == str(visible):  # it sees only its own
        return list(range(visible)) or None
    if visible % tasks:
        raise InputError(f"{tasks} tasks cannot share a node's {visible} GPUs equally; start one task on each node.")
    return list(range(place * visible // tasks, (place + 1) * visible // tasks))
