"""Divides a machine's GPUs among its workers, without starting CUDA.

Each worker gets an equal share through `CUDA_VISIBLE_DEVICES`.
"""

import os
import shutil
import subprocess

# This variable lists all the job's GPUs, while `CUDA_VISIBLE_DEVICES` lists one worker's share.
ALL_GPUS = "KXD_ALL_GPUS"


def visible_gpus() -> list[str]:
    """Returns the ids of the GPUs in `CUDA_VISIBLE_DEVICES`, or else those from `nvidia-smi`."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        return [name for name in names if name not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def gpu_environments(gpus: list[str], workers: int) -> list[dict[str, str]]:
    """Returns each worker's environment variables. Shares are equal, as TensorFlow requires."""
    if not gpus:
        return [{}] * workers
    share = len(gpus) // workers
    if not share:
        raise ValueError(
            f"{workers} workers need a GPU each, and there are {len(gpus)}. Use "
            f"`-n {len(gpus)}`, or set `CUDA_VISIBLE_DEVICES=` to train on CPUs."
        )
    return [
        {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus[i * share : (i + 1) * share]),
            ALL_GPUS: ",".join(gpus),
        }
        for i in range(workers)
    ]
