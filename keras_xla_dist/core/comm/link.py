"""Whether the link between the workers is slow, as all of them have measured it together."""

import time

import numpy as np

from keras_xla_dist.core.comm.collectives import in_own_thread
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.options import Options

# Above this, the processors limit the transport, and it has no waiting to hide behind arithmetic.
_SLOW_BYTES_PER_SECOND = 125e6
_PROBE_BYTES, _PROBES = 2**22, 3
_speeds: list[float] = []  # Has one, once it is measured.


def measure(replicas: Replicas, options: Options) -> None:
    """Does so once in a process, if a choice depends on it. All workers must call it together."""
    if _speeds or options.overlap != "auto" or replicas.have_own_memory:
        return
    team = Team(replicas.worker_count, replicas.worker_index, options.timeout)
    probe = np.zeros(_PROBE_BYTES // 8 // (team.size - 1), np.int64)

    def speed() -> float:
        start = time.perf_counter()
        team.gather_integers(probe, "link's speed")
        return _PROBE_BYTES / (time.perf_counter() - start)

    speeds = in_own_thread(lambda: team.gather_json(max(speed() for _ in range(_PROBES)), "speed"))
    _speeds.append(min(speeds))


def is_slow() -> bool:
    """Asks nobody, and is false until the workers have met."""
    return any(speed < _SLOW_BYTES_PER_SECOND for speed in _speeds)
