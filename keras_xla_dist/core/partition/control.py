"""Partitions calls, branches and loops, by running the same pass over their bodies.

Calls are inlined. A branch or a loop is built on a guess at the placements of its results, and is
built again until the guess holds for every branch and every iteration.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from keras_xla_dist.core.graph import bodies, copying, faults, marks, op_facts
from keras_xla_dist.core.partition import emitting, forms, moves, ranges, sizes
from keras_xla_dist.core.partition.builder import Builder
from keras_xla_dist.core.partition.forms import Form
from keras_xla_dist.core.partition.values import LOCAL, REPLICATED, Source, Split, Value
from keras_xla_dist.core.private.hooks import without_autograph

T = TypeVar("T")


class _Retry(Exception):
    """Signals that a body was built on a guess that it has shown to be wrong."""


def partition(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Partitions a call, a branch or a loop, and returns its outputs."""
    if op.type in op_facts.LOOPS:
        return _retrying(builder, _WhileLoop(builder, op, inputs).build)
    if op.type in op_facts.BRANCHES:
        return _retrying(builder, _Branches(builder, op, inputs).build)
    return inline(builder, op, inputs, *bodies.of(op))


def inline(builder: Builder, op: tf.Operation, inputs: list[Value], body: Any) -> list[Value]:
    with tf.compat.v1.get_default_graph().name_scope(op.name):
        return builder.partition_body(body, inputs)


def stand_in(builder: Builder, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Partitions `FakeParam`, which a branch returns in place of another branch's intermediate."""
    recorded = op.outputs[0]
    if recorded.dtype in (tf.variant, tf.resource):
        make = lambda: copying.copy_op(op, []).outputs[0]  # noqa: E731
    else:
        make = lambda: tf.zeros([size or 0 for size in recorded.shape or ()], recorded.dtype)  # noqa: E731
    value = Value(sizes.deferred(make), REPLICATED, None, recorded.dtype, is_blank=True)
    value.remake = lambda split: value.tensor
    return [value]


def _retrying(builder: Builder, build: Callable[[], T]) -> T:
    counted = len(builder.arithmetic)
    while True:
        try:
            return build()
        except _Retry:
            del builder.arithmetic[counted:]


@contextlib.contextmanager
def _inside(builder: Builder, paths_differ: bool) -> Iterator[None]:
    """Enters a body. If replicas may take different paths, the body can exchange nothing."""
    before = builder.at
    if paths_differ:
        builder.at = dataclasses.replace(before, paths_differ=True, is_verbatim=True)
    try:
        with tf.compat.v1.get_default_graph().name_scope(None), ranges.apart(builder):
            yield
    finally:
        builder.at = before


class _Fault:
    """Carries a body's fault out of it as one more result, once the body turns out to have one."""

    def __init__(self, builder: Builder) -> None:
        self._guard = builder.guard
        self.is_carried = False

    def results(self, earlier: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
        """Returns the extra results that end a body: its fault, or nothing if none is carried."""
        own = self._guard.own
        if own is not None and not self.is_carried:
            self.is_carried = True
            raise _Retry
        fault = faults.first(next(iter(earlier), None), own)
        return [faults.none() if fault is None else fault] if self.is_carried else []

    def taken_from(self, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.is_carried:
            self._guard.own = faults.first(self._guard.own, outputs[-1])
        return outputs[: len(outputs) - self.is_carried]


def _is_own(builder: Builder, value: Value) -> bool:
    return value.placement is LOCAL or emitting.counts_rows(builder, value)


def _shape_for(recorded: tf.Tensor, form: Form) -> tf.TensorShape:
    split = form.placement
    if recorded.dtype == tf.variant or not recorded.shape.rank or not isinstance(split, Split):
        return recorded.shape
    return tf.TensorShape(None if i == split.axis else n for i, n in enumerate(recorded.shape))


class _Branches:
    """Partitions an `If` or a `Case`, so that all branches return results of the same forms."""

    def __init__(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> None:
        self._builder, self._op = builder, op
        self._choice, *self._arguments = inputs
        self._graph = tf.compat.v1.get_default_graph()
        self._bodies = bodies.of(op)
        self._paths_differ = _is_own(builder, self._choice)
        self._agreed: list[Form] | None = None
        self._results: list[list[Value]] = []
        self._fault = _Fault(builder)

    def build(self) -> list[Value]:
        builder, op = self._builder, self._op
        self._results = []
        branches = [without_autograph(functools.partial(self._branch, g)) for g in self._bodies]
        choice = moves.whole(builder, self._choice)
        if op.type.endswith("If"):
            outputs = tf.cond(choice, *branches, name=op.name)
        else:
            outputs = tf.switch_case(choice, branches, name=op.name)
        assert self._agreed is not None
        outputs = tf.nest.flatten(outputs)
        marks.set_origin(op_facts.behind_identities(outputs[0]).op, op)
        outputs = self._fault.taken_from(outputs)
        values = []
        for index, (form, recorded) in enumerate(zip(self._agreed, op.outputs, strict=True)):
            form = dataclasses.replace(form, source=max(form.source, self._choice.source))
            value = self._common(index) or forms.value_with(builder, outputs[index], form, recorded)
            values.append(emitting.with_rows(builder, value))
        return values

    def _branch(self, body: Any) -> list[tf.Tensor]:
        builder = self._builder
        with _inside(builder, self._paths_differ):
            results = builder.partition_body(body, self._arguments)
            fault = self._fault.results()
            self._results.append(results)
            if self._agreed is None and len(self._results) == len(self._bodies):
                self._agree()
            wanted = self._agreed or map(forms.form_of, results)
            tensors = [forms.conform(builder, *pair) for pair in zip(results, wanted, strict=True)]
        return [*(tensors or [tf.constant(0)]), *fault]

    def _agree(self) -> None:
        """Finds forms for the results. Starts again if an earlier branch must change its own."""
        self._agreed, is_settled = [], True
        for column in zip(*self._results, strict=True):
            own = [forms.form_of(value) for value in column]
            form = sizes.within(self._graph, functools.partial(_join_all, own))
            self._agreed.append(Form(LOCAL, None) if self._paths_differ else form)
            for earlier in own[:-1]:
                is_moved = earlier.placement not in (self._agreed[-1].placement, LOCAL)
                is_moved &= form.placement is not LOCAL or earlier.placement is not REPLICATED
                is_settled &= not is_moved and (form.is_blank or not earlier.is_blank)
        if not is_settled:
            raise _Retry

    def _common(self, index: int) -> Value | None:
        """Returns the value from outside that every branch passes on, if there is one."""
        real = {results[index] for results in self._results if not results[index].is_blank}
        return real.pop() if len(real) == 1 and real <= set(self._arguments) else None


def _join_all(own: Sequence[Form]) -> Form:
    return functools.reduce(forms.join, map(forms.visible, own))


def _count_diverged(builder: Builder) -> int:
    return sum(variable.has_diverged for variable in builder.variables)


class _WhileLoop:
    """Partitions a `While`, so that each loop variable has the same form in every iteration."""

    def __init__(self, builder: Builder, op: tf.Operation, inputs: list[Value]) -> None:
        self._runs_whole = not (
            builder.assumed.splits_lists or builder.at.is_verbatim or builder.has_local_sizes
        )
        if self._runs_whole:
            inputs = [moves.placed(builder, v, REPLICATED) if v.split else v for v in inputs]
        self._builder, self._op, self._inputs = builder, op, inputs
        self._graph = tf.compat.v1.get_default_graph()
        self._condition, self._step = bodies.of(op)
        pairs = zip(self._step.inputs, self._step.outputs, strict=True)
        self._forms = {
            index: self._first_guess(inputs[index])
            for index, (start, end) in enumerate(pairs)
            if op_facts.behind_identities(end) is not start and start.dtype != tf.resource
        }
        self._gathered: set[int] = set()  # Loop variables that turned out not to stay split.
        self._paths_differ = False
        self._source = Source.CONSTANTS
        self._fault = _Fault(builder)
        self._condition_looks_up = False

    def build(self) -> list[Value]:
        builder = self._builder
        shapes = [_shape_for(self._step.inputs[i], form) for i, form in self._forms.items()]
        starts = [moves.move(builder, self._inputs[i], f.placement) for i, f in self._forms.items()]
        for tensor, shape in zip(starts, shapes, strict=True):
            tensor.set_shape(shape)
        outputs = tf.while_loop(
            without_autograph(functools.partial(self._goes_on)),
            without_autograph(functools.partial(self._once, shapes)),
            starts + [faults.none()] * self._fault.is_carried,
            shape_invariants=shapes + [faults.SPEC.shape] * self._fault.is_carried,
            parallel_iterations=self._op.get_attr("parallel_iterations"),
            name=self._op.name,
        )
        outputs = tf.nest.flatten(outputs)
        marks.set_origin(op_facts.behind_identities(outputs[0]).op, self._op)
        values = self._values(self._fault.taken_from(outputs), self._op.outputs, self._source)
        self._test_condition(values)
        return [emitting.with_rows(builder, value) for value in values]

    def _test_condition(self, values: list[Value]) -> None:
        """Repeats the condition's lookups outside it, since it has no result to carry a fault."""
        if self._condition_looks_up:
            self._builder.partition_body(self._condition, values)

    def _first_guess(self, value: Value) -> Form:
        builder, form = self._builder, dataclasses.replace(forms.form_of(value), entries=None)
        if value.dtype == tf.variant:
            return forms.form_of(value)
        if _is_own(builder, value):
            return Form(LOCAL, None)
        if builder.at.is_verbatim:
            return Form(LOCAL if value.split else REPLICATED, None, source=value.source)
        if value.remake and not self._runs_whole and (split := builder.split_of(value.shape)):
            return dataclasses.replace(form, placement=split)
        return form

    def _values(
        self, tensors: Sequence[tf.Tensor], recorded: Sequence[tf.Tensor], source: Source
    ) -> list[Value]:
        values = list(self._inputs)
        for (index, form), tensor in zip(self._forms.items(), tensors, strict=False):
            form = dataclasses.replace(form, source=max(form.source, source))
            values[index] = forms.value_with(self._builder, tensor, form, recorded[index])
            if values[index].is_blank:
                values[index].remake = lambda split, tensor=tensor: tensor
        return values

    def _goes_on(self, *tensors: tf.Tensor) -> tf.Tensor:
        builder = self._builder
        with _inside(builder, self._paths_differ):
            values = self._values(tensors, self._step.inputs, Source.VARIABLES)
            (answer,) = builder.partition_body(self._condition, values)
            effects = {op.type for op in self._condition.control_outputs} - op_facts.VARIABLE_READS
            self._condition_looks_up = builder.guard.own is not None and not effects
            if _is_own(builder, answer) and not self._paths_differ:
                self._paths_differ = True
                self._forms = dict.fromkeys(self._forms, Form(LOCAL, None))
                raise _Retry
            self._source = answer.source
            return moves.whole(builder, answer)

    def _once(self, shapes: list[tf.TensorShape], *tensors: tf.Tensor) -> list[tf.Tensor]:
        builder, diverged = self._builder, _count_diverged(self._builder)
        with _inside(builder, self._paths_differ):
            values = self._values(tensors, self._step.inputs, Source.VARIABLES)
            self._test_condition(values)
            results = builder.partition_body(self._step, values)
            fault = self._fault.results(tensors[len(self._forms) :])
            self._source = max(self._source, *(results[index].source for index in self._forms))
            # What a list holds follows from the other guesses, so those are settled first.
            for of_lists in (False, True):
                places = [i for i in self._forms if (values[i].dtype == tf.variant) == of_lists]
                holds = [self._update(i, values[i], results[i]) for i in places]
                if not all(holds) or _count_diverged(builder) > diverged:
                    raise _Retry
            ends = [
                moves.move(builder, results[i], form.placement) for i, form in self._forms.items()
            ]
        for tensor, shape in zip(ends, shapes, strict=True):
            tensor.set_shape(shape)
        return ends + fault

    def _update(self, index: int, start: Value, end: Value) -> bool:
        """Widens a loop variable's form to hold after an iteration too.

        Returns whether the body that was built on the old form is still valid.
        """
        builder, old = self._builder, self._forms[index]
        new = forms.join(old, sizes.within(self._graph, lambda: forms.visible(forms.form_of(end))))
        if new.placement is REPLICATED and old.placement is not REPLICATED:
            self._gathered.add(index)
        if index in self._gathered and new.placement is not LOCAL:
            new = dataclasses.replace(new, placement=REPLICATED)
        self._forms[index] = new
        if not old.is_blank:
            return new == old
        first = self._inputs[index]
        is_unread = not start.was_read
        return new == old or (
            is_unread and moves.move(builder, first, new.placement) is first.tensor
        )
