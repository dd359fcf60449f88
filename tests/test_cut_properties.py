"""Random programs give the same results and side effects, cut and uncut."""

import os

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import keras_xla_dist as kxd
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Region, Round
from tests.support import assert_close, mirrored

pytestmark = pytest.mark.filterwarnings("ignore::keras_xla_dist.FallbackWarning")

REPLICAS = 2
LEAVES = [
    "mix",
    "read",
    "assign",
    "assign_add",
    "python",
    "string",
    "log",
    "assert",
    "sum",
    "gather",
]
leaves = st.tuples(st.sampled_from(LEAVES), st.integers(0, 99), st.integers(0, 99))
instructions = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["if", "while"]),
        st.integers(0, 99),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
programs = st.lists(instructions, min_size=3, max_size=10)


def execute(program, values, machine):
    """Appends each instruction's result to `values`, and returns the last."""
    for name, first, second in program:
        a = values[-1 - first % len(values)]
        if name in ("if", "while"):
            values.append(
                getattr(machine, f"run_{name}")(
                    first,
                    a,
                    lambda x, body=second, seen=tuple(values): execute(body, [*seen, x], machine),
                )
            )
        else:
            values.append(machine.apply(name, a, values[second % len(values)], second % 2))
    return values[-1]


class Reference:
    """NumPy, with the replicas along the first axis."""

    def __init__(self):
        self.variables = [np.full((REPLICAS, 3), 0.5), np.full((REPLICAS, 3), -0.25)]
        self.log = []

    def apply(self, name, a, b, slot):
        if name in ("assign", "assign_add"):
            mean = np.broadcast_to(a.mean(0), a.shape)
            self.variables[slot] = mean + (name == "assign_add") * self.variables[slot]
        if name == "log":
            self.log.append(a)
        return {
            "mix": np.tanh(a * 0.7 + b),
            "read": a * 0.5 + self.variables[slot],
            "python": np.sin(a),
            "string": a + 2,
            "sum": np.broadcast_to(a.sum(0), a.shape) * 0.5,
            "gather": np.broadcast_to(a.reshape(-1)[2:5], a.shape),
        }.get(name, a)

    def run_if(self, number, a, body):
        return body(a) if number % 3 else a

    def run_while(self, number, a, body):
        for _ in range(number % 3):
            a = body(a)
        return a


class Machine:
    def __init__(self):
        with mirrored(REPLICAS).scope():
            self.variables = [
                tf.Variable([value] * 3, aggregation=tf.VariableAggregation.MEAN)
                for value in (0.5, -0.25)
            ]
            self.three = tf.Variable(3)  # Keeps conditions from being decided while tracing.
        self.logs = [[] for _ in range(REPLICAS)]

    def apply(self, name, a, b, slot):
        replica = tf.distribute.get_replica_context()
        if name in ("assign", "assign_add"):
            getattr(self.variables[slot], name)(a)
        elif name == "log":
            tf.py_function(
                lambda i, x: self.logs[int(i)].append(x.numpy()),
                [replica.replica_id_in_sync_group, a],
                [],
            )
        elif name == "assert":
            tf.debugging.assert_less(a, 1e30)
        return {
            "mix": lambda: tf.tanh(a * 0.7 + b),
            "read": lambda: a * 0.5 + self.variables[slot],
            "python": lambda: tf.ensure_shape(tf.py_function(tf.sin, [a], a.dtype), [3]),
            "string": lambda: a + tf.cast(tf.strings.length(tf.as_string(self.three * 4)), a.dtype),
            "sum": lambda: replica.all_reduce("SUM", a) * 0.5,
            "gather": lambda: tf.ensure_shape(replica.all_gather(a, 0)[2:5], [3]),
        }.get(name, lambda: a)()

    def run_if(self, number, a, body):
        return tf.cond(number % self.three > 0, lambda: body(a), lambda: a)

    def run_while(self, number, a, body):
        return tf.while_loop(
            lambda i, _: i < number % self.three, lambda i, x: (i + 1, body(x)), (0, a)
        )[1]


def as_step(program, machine, **arguments):
    step = tf.autograph.experimental.do_not_convert(lambda x: execute(program, [x], machine))
    return kxd.function(step, **arguments)


INPUTS = np.array([[0.1, -0.4, 0.9], [0.7, 0.2, -0.3]], "float32")


def distributed_inputs():
    return mirrored(REPLICAS).experimental_distribute_values_from_function(
        lambda context: tf.constant(INPUTS[context.replica_id_in_sync_group])
    )


def seeded(examples):
    """Failures are not shrunk, because every attempt compiles. CI also runs more examples."""
    return settings(
        max_examples=max(examples, int(os.environ.get("KXD_LEAST_EXAMPLES", 0))),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@seeded(15)
@given(programs, st.sampled_from(["auto", "auto", False]), st.sampled_from(["auto", "ring"]))
def test_cutting_changes_no_result_and_no_side_effect(program, jit_compile, collective):
    reference, machine, strategy = Reference(), Machine(), mirrored(REPLICAS)
    step = as_step(
        program,
        machine,
        jit_compile=jit_compile,
        distribute_options=kxd.Options(collective=collective),
    )
    for _ in range(2):  # The first call runs region by region, and the second as a graph.
        result = strategy.experimental_local_results(strategy.run(step, (distributed_inputs(),)))
        assert_close(np.stack(result), execute(program, [INPUTS], reference))
    for variable, expected in zip(machine.variables, reference.variables, strict=True):
        assert_close(np.stack([copy.numpy() for copy in variable.values]), expected)
    for replica, log in enumerate(machine.logs):
        assert_close(log, [entry[replica] for entry in reference.log])


@seeded(15)
@given(programs)
def test_regions_hold_no_obstacle_and_exchanges_do_not_depend_on_xla(program):
    signatures = []
    for mode in ("auto", False):
        step = as_step(program, Machine())
        compiled = step._dispatch.program(mirrored(REPLICAS), ((distributed_inputs(),), {}), mode)
        signatures.append(compiled.exchange_signature())
        for part in compiled.steps():
            if isinstance(part, Region):
                assert not any(node.exchange for node in part.nodes)
                types = {node.op.type for node in part.nodes}
                assert part.lane is not Lane.XLA or not types & {
                    "EagerPyFunc",
                    "Assert",
                    "AsString",
                }
            elif isinstance(part, Round):
                assert all(node.exchange for node in part.nodes)
    assert signatures[0] == signatures[1]
