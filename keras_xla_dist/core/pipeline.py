"""Turns a recorded step into a schedule, by partitioning it, running the passes and planning it.

To add a pass, put a file in `passes/` and a line in `PASSES`. `memory/` may rewrite the schedule
later, once the size of a batch is known.
"""

from typing import Any

from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.config import StepConfig, Target
from keras_xla_dist.core.diagnostics.progress import graph_phase
from keras_xla_dist.core.graph import flow as flows
from keras_xla_dist.core.graph import reuse
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.partition.trace import Trace, partition
from keras_xla_dist.core.passes.agreeing import agree_on_rounding
from keras_xla_dist.core.passes.counters import forward_counters
from keras_xla_dist.core.passes.guarding import guard_writes, share_fault
from keras_xla_dist.core.passes.packing import pack_exchanges
from keras_xla_dist.core.passes.respelling import respell_for_xla
from keras_xla_dist.core.passes.row_updates import update_by_rows
from keras_xla_dist.core.passes.staging import stage_weights
from keras_xla_dist.core.plan.plan import Schedule, make_schedule

PASSES: tuple[flows.Pass, ...] = (
    respell_for_xla,
    forward_counters,
    share_fault,
    guard_writes,
    agree_on_rounding,
    update_by_rows,
    pack_exchanges,
    stage_weights,
)


def plan_step(
    recording: Recording, specs: Any, config: StepConfig, transport: Transport, is_strict: bool
) -> tuple[Trace, Target, Schedule]:
    """Returns the partitioned trace of a recorded step, its target and its schedule.

    `specs` describes one replica's arguments. A strict step raises if XLA refuses a part of it.
    """
    with graph_phase("dividing it among the replicas"):
        trace = partition(recording, specs, config)
    with graph_phase("planning"), reuse.of_constants():
        flow = flows.read(trace.graph, trace.inputs, trace.all_outputs)
        target = Target(
            trace.config,
            transport.overlaps,
            flow.resources(trace.resources),
            trace.equal_variables,
            trace.ragged_inputs,
            transport.ring(),
            trace.backward_end,
            # A strict step would have to back up all that the parts of an update overwrite, until
            # XLA has accepted the last part.
            updates_in_parts=not is_strict,
        )
        for run_pass in PASSES:
            flow = run_pass(flow, target)
        return trace, target, make_schedule(flow, target)
