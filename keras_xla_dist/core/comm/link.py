"""Measures the link between the workers, before a step is planned.

The workers time a few all-reduces together. On a slow link it pays to overlap the exchange of
gradients with the backward pass.
"""

import time

import tensorflow as tf

from keras_xla_dist.core.comm import watchdog
from keras_xla_dist.core.comm.channel import Channel, Load
from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import Options

# Above this, there is too little waiting to pay for the cuts in the backward pass.
_SLOW_BYTES_PER_SECOND = 75e6
_PROBE_BYTES, _PROBES = 2**22, 4
_speeds: list[float] = []  # Holds the link's speed, once it has been measured.


def channel_for(replicas: Replicas, options: Options) -> Channel:
    roll_call = RollCall(replicas.worker_count, replicas.worker_index, options.timeout)
    wish = replicas.chosen_collective if options.collective == "auto" else options.collective
    return Channel(replicas.devices, roll_call, wish, options.compression == "bfloat16")


def measure(replicas: Replicas, options: Options) -> None:
    """Learns the ring's order and the link's speed, if a choice depends on them.

    Each is found only once in a process. All workers must call this function together.
    """
    if options.shard and replicas.worker_count > 1:
        channel_for(replicas, options).ring()
    has_a_choice = options.overlap == "auto" and not replicas.have_own_memory
    if _speeds or replicas.worker_count == 1 or not has_a_choice:
        return
    place = replicas.worker_count, replicas.worker_index, options.timeout
    team, channel = Team(*place), Channel(replicas.devices, RollCall(*place), "ring")
    received = 2 * _PROBE_BYTES * (replicas.count - 1) / replicas.count

    def speed() -> float:
        loads = [Load([tf.zeros([_PROBE_BYTES // 4])])] * len(replicas.devices)
        start = time.perf_counter()
        with watchdog.watching():
            channel.exchange(loads)
        return received / (time.perf_counter() - start)

    speeds = in_own_thread(lambda: team.gather_json(max(speed() for _ in range(_PROBES)), "speed"))
    _speeds.append(min(speeds))


def is_slow() -> bool:
    """Returns whether `measure` has found the link slow. It does not talk to other workers."""
    return any(speed < _SLOW_BYTES_PER_SECOND for speed in _speeds)
