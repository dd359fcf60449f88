"""Says, in the user's terms, where a step needs all replicas' rows, and what that costs.

The work after such an all-gather may run whole on every replica. If that is a large share of the
step's arithmetic, the user gets a warning.
"""

import dataclasses
from collections.abc import Iterable

from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.partition.trace import Trace
from keras_xla_dist.core.plan.plan import Region, Round, Step

_LARGE_SHARE = 0.25
_WORTH_A_WARNING = 10**6  # Operations on numbers in a step. Less takes no time, wherever it runs.
_MOST_LINES = 3


@dataclasses.dataclass(frozen=True)
class Gather:
    """Describes an all-gather of the rows that one operation needs from all replicas."""

    operation: str
    layer: str | None
    source: str | None  # "file:line" in the user's code.
    bytes: int  # The whole tensor's bytes. Sizes that are not known yet are estimated.

    def __str__(self) -> str:
        return f"{self.bytes:,} bytes for {self.operation}{findings.place(self.layer, self.source)}"


def gathers_in(steps: Iterable[Step], trace: Trace) -> list[Gather]:
    rounds = (step for step in steps if isinstance(step, Round))
    causes = dict.fromkeys(mark.cause for step in rounds for mark in step.exchanges)
    scopes = trace.recording.layer_scopes
    return [
        Gather(c.op.type, findings.layer_of(c.op, scopes), findings.user_source(c.op), c.bytes)
        for c in causes
        if c
    ]


def repeated_work(steps: list[Step], trace: Trace) -> str | None:
    """Returns a warning, if every replica does a large share of the batch's arithmetic."""
    gathers = sorted(gathers_in(steps, trace), key=lambda gather: -gather.bytes)
    if not gathers:
        return None
    live = {node.op for step in steps if isinstance(step, Region) for node in step.nodes}
    repeated = sum(
        n
        for n, whole, op in trace.arithmetic
        if whole and (op in live or op.graph is not trace.graph)
    )
    # Divided work counts even if it is not live, since a loop over rows has only copies of it.
    total = repeated + sum(n for n, whole, _ in trace.arithmetic if not whole)
    if repeated < max(_LARGE_SHARE * total, _WORTH_A_WARNING):
        return None
    causes = "".join(f"\n  - {gather}" for gather in gathers[:_MOST_LINES])
    return (
        f"About {repeated / total:.0%} of this step's arithmetic runs on every replica for the "
        f"whole batch. The results are right, but more replicas will not speed that part up. It "
        f"follows these gathers, which `kxd.explain` lists in full:{causes}"
    )
