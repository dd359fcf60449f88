"""Chooses between NCCL and TensorFlow's ring, and starts NCCL so that it cannot hang the process.

NCCL needs a separate GPU for each replica, so the workers first compare their cards. Its first
collective runs in background threads, under a timeout.
"""

import concurrent.futures
import hashlib
import threading
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm import watchdog
from keras_xla_dist.core.comm.collectives import Group, in_own_thread
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.core.devices import cards_of, identity
from keras_xla_dist.errors import WorkerError

# Workers trace at different times, so they agree on each choice only once.
_groups: dict[Hashable, Group] = {}


def group_for(devices: tuple[str, ...], roll_call: RollCall, wish: str) -> Group:
    """Returns a group that is ready for use. `wish` is "auto", "nccl" or "ring"."""
    key = identity(devices), roll_call.workers, wish
    if key not in _groups:
        _groups[key] = in_own_thread(lambda: _choose(devices, roll_call, wish))
    return _groups[key]


def _choose(devices: tuple[str, ...], roll_call: RollCall, wish: str) -> Group:
    own = [] if wish == "ring" else cards_of(devices)
    if not own:
        return Group(devices, roll_call.workers)
    digests = b"".join(hashlib.sha256(card.encode()).digest()[:8] for card in own)
    cards = roll_call.gather(f"its {len(own)} GPUs, for NCCL", np.frombuffer(digests, np.int64))
    if len(np.unique(cards)) < cards.size:
        if wish == "nccl":
            raise ValueError(
                f"NCCL needs a GPU for each replica, but {cards.size} replicas share "
                f'{len(np.unique(cards))}. Use `Options(collective="ring")`.'
            )
        return Group(devices, roll_call.workers)
    group = Group(devices, roll_call.workers, "nccl")
    if roll_call.workers > 1:
        _bootstrap(group, roll_call)
    return group


def _bootstrap(group: Group, roll_call: RollCall) -> None:
    """Runs the first collective in threads that can be left behind, since no abort ends it."""

    def connect(device: str, outcome: concurrent.futures.Future[tf.Tensor]) -> None:
        try:
            outcome.set_result(group.run("sum", device, tf.zeros([1])))
        except Exception as error:
            outcome.set_exception(error)

    outcomes = {device: concurrent.futures.Future[tf.Tensor]() for device in group.devices}
    for pair in outcomes.items():
        threading.Thread(target=connect, args=pair, daemon=True).start()
    done, waiting = concurrent.futures.wait(
        outcomes.values(), roll_call.timeout, concurrent.futures.FIRST_EXCEPTION
    )
    with watchdog.watching():
        for outcome in done:
            outcome.result()
    if waiting:
        raise WorkerError(
            f"{watchdog.lost_worker(roll_call.worker, roll_call.timeout)} This happened while NCCL "
            "was connecting the GPUs: set `NCCL_DEBUG=INFO` to see where it stopped."
        )
