"""Each pass alone, on random graphs: what it makes, compiled, does what the graph did."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.config import StepConfig, Target, WrittenFor
from keras_xla_dist.core.graph import faults, marks
from keras_xla_dist.core.graph import flow as flows
from keras_xla_dist.core.passes.counters import forward_counters
from keras_xla_dist.core.passes.guarding import guard_writes
from keras_xla_dist.core.passes.packing import pack_exchanges
from keras_xla_dist.core.passes.respelling import respell_for_xla
from keras_xla_dist.core.passes.row_updates import update_by_rows
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region, make_schedule, plan_of
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.interpreter import Frame, Interpreter
from keras_xla_dist.core.run.regions import Regions
from keras_xla_dist.options import Options
from tests.support import assert_close
from tests.test_cut_properties import seeded

pytestmark = [pytest.mark.versions, pytest.mark.optimised]


class Passed:
    """A function's graph after some passes, on one device."""

    def __init__(self, function, arguments, *passes):
        self._arguments = list(map(tf.constant, arguments))
        traced = tf.function(function, autograph=False)
        self._concrete = traced.get_concrete_function(*self._arguments)
        graph = self._concrete.graph
        self.before = self.flow = flows.read(graph, graph.inputs, graph.outputs)
        replicas = Replicas.of(tf.distribute.get_strategy())
        config = StepConfig(replicas, Options(), WrittenFor.ONE_DEVICE, None)
        resources = self.flow.resources({id(inner): outer for outer, inner in graph.captures})
        self.target = Target(config, resources=resources)
        for run_pass in passes:
            self.flow = run_pass(self.flow, self.target)
        self.plan = plan_of(make_schedule(self.flow, self.target), self.target)

    def count(self, op_type):
        return sum(node.type == op_type for node in self.flow.all_nodes())

    def run(self):
        def refuse(steps):
            raise AssertionError("XLA has refused a region.")

        assert any(isinstance(s, Region) and s.lane is Lane.XLA for s in self.plan.steps)
        frame = Frame(self.target.replicas.devices[0], {})
        frame.write(self.plan.inputs, self._arguments + self._concrete.captured_inputs)
        transport = Transport(self.target.replicas, Options())
        Interpreter(Regions(refuse), transport, self.plan.steps).run(self.plan.steps, [frame])
        return frame.read(self.plan.outputs)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def with_gradients(function):
    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            score = tf.sin(result := function(*inputs))
        return [result, *tape.gradient(score, inputs)]

    return both


@seeded(3)
@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.sampled_from(["SAME", "VALID"]))
def test_respellings_compute_the_same(stride, window, multiplier, padding):
    @with_gradients
    def function(images, kernel):
        pooled = tf.nn.max_pool2d(tf.nn.gelu(images), 2, 2, "VALID")
        return tf.nn.depthwise_conv2d(pooled, kernel, [1, stride, stride, 1], padding)

    arguments = normal(2, 8, 6, 2), normal(window, 2, 2, multiplier)
    passed = Passed(function, arguments, respell_for_xla)
    slow = {node.type for node in passed.before.nodes} - {node.type for node in passed.flow.nodes}
    assert {"MaxPoolGrad", "DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropFilter"} <= slow
    assert not passed.count("Erfc")
    assert_close(passed.run(), function(*map(tf.constant, arguments)))


def test_hues_are_tensorflows_own_also_for_ties_greys_and_black():
    def function(colours):
        return [tf.image.rgb_to_hsv(colours)]

    colours = np.array(list(np.ndindex(4, 4, 4)), "float32") / 3
    passed = Passed(function, [colours], respell_for_xla)
    assert not passed.count("RGBToHSV") and not passed.count("Equal")
    assert_close(passed.run(), function(colours))


def test_the_tail_of_erfc_keeps_its_precision_outside_gelu():
    def function(x):
        with tf.name_scope("Gelu"):
            return [tf.math.log(tf.math.erfc(-x * 0.5))]

    passed = Passed(function, [[-12.0]], respell_for_xla)
    assert passed.flow is passed.before
    assert_close(passed.run(), function(tf.constant([-12.0])))


WRITES = {
    "assign": lambda v, x: v.assign(x * 2),
    "add": lambda v, x: v.assign_add(x),
    "read": lambda v, x: None,
    "row": lambda v, x: v.scatter_update(tf.IndexedSlices(x[:1], [1])),
    "largest": lambda v, x: v.scatter_max(tf.IndexedSlices(x[:1] + 9, [0])),
    "branch": lambda v, x: tf.cond(x[0] > 0, lambda: v.assign_sub(x) + 0, lambda: v.assign(x) + 0),
    "loop": lambda v, x: tf.while_loop(
        lambda i: i < 2, lambda i: [v.assign_add(x)[0] * 0 + i + 1], [0]
    ),
}
writes = st.lists(
    st.tuples(st.sampled_from(list(WRITES)), st.integers(0, 1)), min_size=4, max_size=8
)


def write_all(program, variables, x):
    for name, index in [("assign", 0), *program]:
        WRITES[name](variables[index], x)
        x = x + variables[index] % 5
    return x


def two_variables():
    return [tf.Variable([1, 2]), tf.Variable([3, 4])]


@seeded(4)
@given(writes)
def test_forwarded_counters_have_the_values_that_they_would_be_read_with(program):
    variables, twins = two_variables(), two_variables()
    passed = Passed(lambda x: write_all(program, variables, x), [[1, 2]], forward_counters)
    reads = sum(node.type == "ReadVariableOp" for node in passed.before.all_nodes())
    assert passed.count("ReadVariableOp") < reads
    assert_close(passed.run(), [write_all(program, twins, tf.constant([1, 2]))], 0)
    assert_close(variables, twins, 0)


@seeded(5)
@given(writes, st.integers(0, 4))
def test_a_fault_leaves_every_variable_whenever_it_is_known(program, cut):
    def function(x, number):
        x = write_all(program[:cut], variables, x)
        fault = tf.cast(tf.stack([number, *tf.unstack(x)]), tf.int64)
        verdict = marks.passed_through([fault], faults.Verdict([]))
        return [write_all(program[cut:], variables, x), *verdict]

    for number in (1, 0):
        variables, twins = two_variables(), two_variables()
        Passed(function, [[1, 2], number], guard_writes).run()
        if not number:
            write_all(program[cut:], twins, write_all(program[:cut], twins, tf.constant([1, 2])))
        assert_close(variables, twins, 0)


ARITHMETIC = {
    "scale": lambda g, table: g * 0.5,
    "square": lambda g, table: tf.square(g),
    "shift": lambda g, table: g + 1.0,
    "mix": lambda g, table: (g - table) * 0.1,
    "weigh": lambda g, table: g * table,
    "normalise": lambda g, table: g / tf.sqrt(tf.reduce_sum(tf.square(g * 1.0)) + 1.0),
}


@seeded(6)
@given(
    st.lists(st.sampled_from(list(ARITHMETIC)[:-1]), max_size=3),
    st.booleans(),
    st.sampled_from(["assign", "assign_add", "assign_sub"]),
    st.lists(st.integers(0, 6), min_size=4, max_size=4),
    st.sampled_from([0, 0, 1]),
)
def test_an_update_by_rows_is_the_dense_one(names, normalises, write, rows, fault):
    def update(table, gradient):
        for name in ["normalise"] * normalises + names:
            gradient = ARITHMETIC[name](gradient, table)
        getattr(table, write)(gradient)

    def function(values, indices, fault):
        dense = tf.math.unsorted_segment_sum(values, indices, 7)
        verdict = marks.passed_through([fault], faults.Verdict([]))
        update(table, marks.passed_through([dense, values, indices], marks.FromSlices())[0])
        return verdict

    table, twin = tf.Variable(normal(7, 3)), tf.Variable(normal(7, 3))
    arguments = normal(4, 3), rows, np.array([fault, 0, 0])
    passed = Passed(function, arguments, guard_writes, update_by_rows)
    sums = [node for node in passed.flow.nodes if node.type == "UnsortedSegmentSum"]
    assert all(node.op.outputs[0].shape[0] != 7 for node in sums)
    passed.run()
    if not fault:
        update(twin, tf.math.unsorted_segment_sum(normal(4, 3), rows, 7))
    assert_close(table, twin)


@seeded(4)
@given(st.lists(st.lists(st.integers(1, 4), max_size=2), min_size=2, max_size=12))
def test_packed_tensors_come_back_as_they_went(shapes):
    def function(*parts):
        return [marks.exchange([part * 2], "sum", "test")[0] + 1 for part in parts]

    parts = [normal(*shape) + np.float32(index) for index, shape in enumerate(shapes)]
    passed = Passed(function, parts, pack_exchanges)
    (exchange,) = passed.flow.marked(marks.Exchange)
    assert len(exchange.inputs) == 1
    assert_close(passed.run(), [part * 2 + 1 for part in parts])


def test_a_pass_leaves_the_flow_that_it_was_given():
    variable = tf.Variable([1, 2])
    passed = Passed(lambda x: write_all([("branch", 0)], [variable], x), [[1, 2]])
    nodes = [dataclasses.replace(node) for node in passed.flow.nodes]
    assert forward_counters(passed.flow, passed.target) is not passed.flow
    for node, copy in zip(passed.flow.nodes, nodes, strict=True):
        assert all(value is vars(copy)[name] for name, value in vars(node).items())
