"""Records a step as one device would run it.

The step's Python is traced into a graph, under the hooks of `tf_hooks`.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_dist.core.config import StepConfig
from keras_xla_dist.core.diagnostics.progress import graph_phase
from keras_xla_dist.core.graph import bodies, structures
from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.core.partition import picks
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import tf_hooks
from keras_xla_dist.core.record.recorder import Recorder

Step = Callable[[Recorder, Any], Any]


def record_until_built(
    step: Step, specs: Any, config: StepConfig, knows_rows: bool = False
) -> Recorder:
    """Records `step(recorder, tensors)`, and records it again if the first recording is stale.

    A recording is stale if, for example, it has created variables.
    """
    sliced: set[int] = set()
    # As in `tf.function`, a trace that makes variables is dropped with what it wrote to them.
    for _ in range(2):
        if not (recorder := record_once(step, specs, config, knows_rows, sliced)).is_stale:
            recorder.selections = picks.masked_selections(recorder)
            return recorder
    raise ValueError("The step makes new variables on every call. Make them once, outside it.")


def record_once(
    step: Step, specs: Any, config: StepConfig, knows_rows: bool, sliced: set[int] | None = None
) -> Recorder:
    """Traces `step` once, on placeholders for `specs`, and returns its recorder."""
    made: list[Recorder] = []

    def run(placeholders: list[tf.Tensor]) -> list[tf.Tensor]:
        made.append(recorder := Recorder(config, knows_rows, set() if sliced is None else sliced))
        recorder.ragged_inputs = set(map(id, structures.ragged_inputs(specs, placeholders)))
        with tf_hooks.recording(recorder):
            result = step(recorder, structures.replace_tensors(specs, placeholders))
            recorder.result = tf.nest.map_structure(structures.as_tensor, result)
            return [tf.identity(tensor) for tensor in flat_tensors(recorder.result)]

    # In XLA's context, the gradients of branches and loops hide no tensors in optionals.
    with graph_phase("recording"), config.replicas.scope(), bodies.xla_context():
        tf_private.graph_from_function("step", run, None, None, signature=[flat_tensors(specs)])
    return made[0]
