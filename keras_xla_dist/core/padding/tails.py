"""Pushes what is known of a batch's padding through one operation.

Each span has a live head and a dead tail. A tensor with one span thus has two regions, and
attention's scores have four. A region is written as the set of the spans that are dead in it.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.padding import early
from keras_xla_dist.core.padding.sequences import INDEXED
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.arithmetic import elementwise

T = TypeVar("T")
# A softmax gives exactly zero, in any dtype, to a score that is lower than another by this much.
HUGE = 5e3
# Operations that only move or repeat the elements of their inputs.
REARRANGING = frozenset(
    """
    BroadcastTo ConcatV2 ExpandDims Fill GatherV2 Mask Pack Reshape Slice Split SplitV Squeeze
    StridedSlice Tile Transpose Unpack
    """.split()
)
# The inputs that make an operation's result zero by being zero.
_FACTORS: dict[str, Sequence[int]] = {
    op_type: inputs
    for inputs, op_types in {
        (0, 1): "LogicalAnd Mul MulNoNan",
        (0,): """BiasAddGrad DivNoNan EluGrad LeakyReluGrad Mean Pad RealDiv Relu6Grad ReluGrad
            SeluGrad SoftplusGrad SoftsignGrad Xdivy Xlog1py Xlogy""",
        (1,): "ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad",
        (4,): "StridedSliceGrad",
    }.items()
    for op_type in op_types.split()
}
# For these, the signature names such inputs.
_SUMS = frozenset(
    """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 DenseBincount Einsum L2Loss MatMul Sum
    UnsortedSegmentSum
    """.split()
)


class Known(NamedTuple):
    """The value of all elements in one region."""

    value: Any
    because: frozenset[Item] = frozenset()  # The items whose padding this takes for granted.
    is_rough: bool = False  # The value is hugely negative, and an activation was added to it.

    @property
    def is_low(self) -> bool:
        return bool(float(self.value) <= -1.5 * HUGE)


def is_exactly(known: Known | None, value: Any) -> bool:
    return known is not None and not known.is_rough and bool(known.value == value)


def subsets(things: Iterable[T]) -> list[frozenset[T]]:
    listed = list(things)
    counts = range(len(listed) + 1)
    return [frozenset(own) for n in counts for own in itertools.combinations(listed, n)]


def reasons(knowns: Iterable[Known | None]) -> frozenset[Item]:
    return frozenset().union(*(known.because for known in knowns if known))


def common(knowns: Sequence[Known | None]) -> Known | None:
    """Returns what is known of a region that is made of these."""
    first = knowns[0]
    if first is None or any(k is None or k.value != first.value for k in knowns):
        return None
    return Known(first.value, reasons(knowns), any(k and k.is_rough for k in knowns))


def data_inputs(task: Task) -> range:
    """Returns the inputs whose elements a rearranging task moves."""
    if task.type in ("ConcatV2", "Pack"):
        return range(len(task.inputs) - (task.type == "ConcatV2"))
    return range(1, 2) if task.type in ("Fill", "Mask", "Split") else range(1)


def result(
    task: Task, given: Callable[[int], Known | None], is_flag: Callable[[Item], bool]
) -> Known | None:
    """Returns what is known of one element of a task's result or, in a reduction, of one term.

    Args:
        given: Says the same of an input, by its number.
        is_flag: Says whether an item holds only zeros and ones.
    """
    kind, signature = task.type, task.signature
    if kind in REARRANGING:
        return common([given(index) for index in data_inputs(task)])
    if kind in ("ZerosLike", "OnesLike"):
        return Known(_scalar(task, kind == "OnesLike"))
    if kind in ("Any", "All"):
        return given(0)
    if kind in ("Select", "SelectV2"):
        if (condition := given(0)) and (taken := given(1 if condition.value else 2)):
            return taken._replace(because=reasons([condition, taken]))
        return None if condition else common([given(1), given(2)])
    factors = _FACTORS.get(kind, ())
    if signature and kind in _SUMS:
        factors = signature.maskable
    elif kind == "Minimum":
        factors = [index for index in (0, 1) if is_flag(task.inputs[1 - index])]
    zeros = (known for known in map(given, factors) if known and is_exactly(known, 0))
    if zero := min(
        zeros, key=lambda known: sum(item.count for item in known.because), default=None
    ):
        return Known(_scalar(task, 0), zero.because)
    if kind in INDEXED or SIGNATURES.get(kind) is not elementwise:
        return None
    return _of_elements(task, [given(index) for index in range(len(task.inputs))])


def _of_elements(task: Task, knowns: list[Known | None]) -> Known | None:
    found = [known for known in knowns if known]
    if task.type == "LogicalOr" and (true := next((k for k in found if k.value), None)):
        return true
    is_rough = len(found) < len(knowns) or any(known.is_rough for known in found)
    if is_rough and not (found and task.outputs[0].dtype.is_floating and _keeps_low(task, knowns)):
        return None
    if (
        len(found) == len(knowns)
        and task.type in ("AddN", "AddV2")
        and not any(k.value for k in found)
    ):
        return Known(_scalar(task, 0), reasons(found))  # Most of a backward pass, at no cost.
    value = early.applied(task, [known.value if known else 0 for known in knowns])
    known = None if value is None else Known(value, reasons(found), is_rough)
    return known if known and (known.is_low or not is_rough) else None


def _keeps_low(task: Task, knowns: list[Known | None]) -> bool:
    """Returns whether a task takes a hugely negative number to another, whatever else it reads."""
    if task.type in ("Mul", "RealDiv"):
        return all(knowns) and sum(k.is_rough for k in knowns if k) == 1
    return task.type in ("Add", "AddN", "AddV2", "Cast", "Sub")


def _scalar(task: Task, number: Any) -> Any:
    return task.outputs[0].dtype.as_numpy_dtype(number)
