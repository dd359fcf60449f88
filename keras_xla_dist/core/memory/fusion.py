"""Models which operations XLA fuses into one kernel, and what a kernel costs.

`footprint` bases its estimates on these models, of which there is one for CPUs and one for GPUs.
"""

from collections.abc import Container, Iterable, Sequence

from keras_xla_dist.core.memory.tasks import Item, Task
from keras_xla_dist.core.partition.rules import SIGNATURES
from keras_xla_dist.core.partition.rules.arithmetic import elementwise

_VIEWS = frozenset("Bitcast ExpandDims Identity IdentityN Reshape Squeeze".split())
# XLA computes these inside whatever reads them...
_FUSED = frozenset(
    [op_type for op_type, describe in SIGNATURES.items() if describe is elementwise]
    + """
    BiasAdd BroadcastTo ConcatV2 Fill Flags GatherV2 Mask OneHot Pack Pad Range Select Slice Split
    SplitV StridedSlice StridedSliceGrad Tile TileOf Transpose Unpack XlaDynamicSlice
    """.split()
)
# ...but these costly ones only if a single kernel reads them.
_COSTLY = frozenset("Cos DivNoNan Erf Erfc Exp GatherV2 Log Pow RealDiv Rsqrt Sigmoid Tanh".split())
_READ_FUSED = _FUSED | frozenset(
    """
    All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp BiasAddGrad Max Mean Min
    Softmax Sum Token
    """.split()
)
_CROSS_ENTROPIES = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"
_IN_PLACE = "SelectV2", "TensorScatterUpdate"
PARTS = "GatherV2", "Slice", "Split", "SplitV", "StridedSlice", "TileOf", "XlaDynamicSlice"
# A GPU's kernel computes a result again if that reads at most so many times the result's bytes.
_REREAD, _MOST_OPERANDS = 1.25, 16
_FEWEST_COUNTED = 4096  # Smaller tensors are fused away.


def is_flip(task: Task) -> bool:
    """Returns whether a task transposes a matrix of weights, which XLA folds into the product."""
    is_transpose = task.type == "Transpose" and task.is_free
    return is_transpose and len(task.inputs[0].dims) == 2 and not task.inputs[0].from_batch


def is_view(task: Task) -> bool:
    """Returns whether a task's result shares the memory of its input."""
    if task.type == "Transpose" and (order := task.inputs[1].entries) is not None:
        return is_flip(task) or order.tolist() == list(range(order.size))
    mark = task.node and task.node.exchange
    return task.type in _VIEWS and (not mark or mark.kind == "blocks")


class Cpu:
    """Models how XLA compiles some tasks for a CPU."""

    fused, read_fused = _FUSED, _READ_FUSED
    # What a byte read or written, and the start of a kernel, cost in arithmetic operations.
    per_byte, per_kernel = 3, 50_000

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks

    def repeats(self, task: Task) -> bool:
        """Returns whether each kernel that reads the result of `task` computes it again."""
        size = sum(item.count for item in task.outputs)
        return task.type not in _COSTLY and sum(item.count >= size for item in task.inputs) <= 1

    def reuses(self, task: Task) -> bool:
        """Returns whether the result of `task` takes the memory of the inputs that it frees."""
        return task.type in self.fused

    def is_in_place(self, task: Task) -> bool:
        """Returns whether the result of `task` goes straight into a variable's memory."""
        return False

    def scratch(self, task: Task) -> int:
        return task.inputs[0].bytes if task.type in _CROSS_ENTROPIES else 0

    def cost(self, task: Task, written: int, stored: Container[Item]) -> float:
        moved = written + sum(item.bytes for item in task.inputs)
        return task.operations + self.per_byte * moved + self.per_kernel


class Gpu(Cpu):
    """Models how XLA compiles some tasks for a GPU. It is fitted to XLA's code for an H100.

    It repeats any arithmetic that saves bytes, and a kernel takes the longer of its arithmetic and
    its traffic. Costs are in operations on 16-bit floats, of which there are 800 trillion a second.
    """

    fused = _FUSED | {"Softmax", "LogSoftmax", *_CROSS_ENTROPIES}
    read_fused = _READ_FUSED | fused
    per_byte, per_kernel = 240, 3_200_000_000

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = with_logs_first(tasks)
        self._makers = {item: task for task in tasks for item in task.outputs}
        self._read: dict[Item, frozenset[Item]] = {}  # What a kernel that computes each reads.
        self._of_entropies: set[Item] = set()
        for task in tasks:
            if task.type in self.fused or is_view(task):
                if task.type in _CROSS_ENTROPIES or self._of_entropies.intersection(task.inputs):
                    self._of_entropies.update(task.outputs)
                read = frozenset().union(*map(self._sources, task.inputs))
                is_kept = len(read) > _MOST_OPERANDS or (
                    _bytes(read) > _REREAD * _bytes(task.outputs) and task.type != "GatherV2"
                )
                self._read |= {} if is_kept else dict.fromkeys(task.outputs, read)
        self._assigned: set[Item] = set()
        for task in reversed(tasks):
            if task.type == "AssignVariableOp":
                self._assigned.add(task.inputs[1])
            elif task.type == "TensorScatterUpdate" and self.is_in_place(task):
                self._assigned.add(task.inputs[0])

    def _sources(self, item: Item) -> frozenset[Item]:
        return self._read.get(item, frozenset([item] if item.count >= _FEWEST_COUNTED else []))

    def repeats(self, task: Task) -> bool:
        is_mask = task.outputs[0].dtype.is_bool and task.inputs[0].dtype.is_floating
        return task.outputs[0] in self._read and not is_mask

    def reuses(self, task: Task) -> bool:
        # The logits' gradient shares its kernel with the sum of the loss, which rules that out.
        return task.type in self.fused and self._of_entropies.isdisjoint(task.inputs)

    def is_in_place(self, task: Task) -> bool:
        return bool(task.outputs) and task.outputs[0] in self._assigned and task.type in _IN_PLACE

    def scratch(self, task: Task) -> int:
        return 2 * task.outputs[0].bytes if task.type == "MaxPoolGrad" else 0

    def cost(self, task: Task, written: int, stored: Container[Item]) -> float:
        read, pending, seen = 0, list(task.inputs), set(task.inputs)
        while pending:  # Back through all that is fused into this kernel.
            item = pending.pop()
            maker = self._makers.get(item)
            if maker is None or item in stored or maker.type in ("ReadVariableOp", *PARTS):
                read += item.bytes
            else:
                pending += [one for one in maker.inputs if one not in seen]
                seen.update(maker.inputs)
        written += task.inputs[1].bytes if task.type.startswith("Assign") else 0
        is_wide = task.operations and task.inputs[-1].dtype.size > 2
        work = max(task.operations * (1 + is_wide), self.per_byte * (read + written))
        is_launched = read + written >= _FEWEST_COUNTED and not (task.node and task.node.exchange)
        return work + self.per_kernel if is_launched else 0


def _bytes(items: Iterable[Item]) -> int:
    return sum(item.bytes for item in items)


def with_logs_first(tasks: Sequence[Task]) -> Sequence[Task]:
    """Moves metrics ahead of the backward pass, as XLA does to free the logits."""
    first = next((index for index, task in enumerate(tasks) if task.is_backward), len(tasks))
    early, late, later = [], [], set[Item]()
    for task in tasks[first:]:
        is_late = task.is_backward or task.is_recomputed or not task.is_free or task.loop
        if is_late or task.group != tasks[first].group or not later.isdisjoint(task.inputs):
            late.append(task)
            later.update(task.outputs)
        else:
            early.append(task)
    return [*tasks[:first], *early, *late]
