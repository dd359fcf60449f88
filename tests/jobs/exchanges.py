"""Two workers exchange tensors in ways that must work, and then in ways that must fail clearly."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.core import devices
from keras_xla_dist.core.comm import collectives, link, nccl, watchdog
from keras_xla_dist.core.comm import team as teams
from keras_xla_dist.core.comm.channel import Load
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.passes.agreeing import agree_on_rounding
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from tests import support
from tests.cluster import outcome_of, save_result, thread_count
from tests.dry_run import PlayedGpus, other_kernels

RING = tf.distribute.experimental.CommunicationImplementation.RING


def all_sum(tensor):
    return tf.distribute.get_replica_context().all_reduce("SUM", tensor)


def all_gather(tensor):
    return tf.distribute.get_replica_context().all_gather(tensor, 0)


def run(strategy, step, *arguments):
    return strategy.experimental_local_results(strategy.run(step, arguments))[0]


def order(strategy, index):
    def gather(rows):
        part = tf.fill([rows, 2], tf.constant(index, tf.int64))
        return Transport(Replicas.of(strategy), kxd.Options()).gather([[part]])[0][0].numpy()

    team = Team(2, index, 60)
    return {
        "uneven": gather(index + 1),
        "one empty": gather(index),
        "all empty": gather(0),
        "short message": team.gather_integers([index], "ranks"),
        "long message": team.gather_integers(np.arange(300) + index, "ranks"),
    }


def loops(strategy, index):
    @kxd.function
    def step(x):
        total = tf.constant(0.0)
        for turn in tf.range(3):
            total += all_sum(tf.reduce_sum(x))
            if turn > 0:
                total += tf.reduce_sum(all_gather(x[:turn]))
        return total

    # Worker 0 runs a graph, while worker 1 meets a new shape each time and runs eagerly.
    totals = [run(strategy, step, tf.ones(2 + index * turn)) for turn in range(3)]

    @tf.function
    def in_own_loop(x):
        return tf.map_fn(lambda row: run(strategy, step, row), x)

    x = tf.ones((2, 2))
    totals += list(in_own_loop(x)) if index else [run(strategy, step, row) for row in x]
    return [float(total) for total in totals]


def surprises(strategy, index):
    """Each series is long enough to be foreseen, and ends in something else."""
    transport, team = Transport(Replicas.of(strategy), kxd.Options()), Team(2, index, 60)

    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None])])
    def both(term, rows):
        (load,) = transport.exchange([Load([term], [rows])])
        return tf.reduce_sum(load.sums[0]), tf.reduce_sum(load.gathers[0])

    def add(value, size=2):
        return float(transport.sum([tf.fill([size], value)])[0][-1])

    def mixed(size=2, rows=1):
        return list(map(float, both(tf.ones(size), tf.ones(rows * index))))

    def after(habit, surprise):
        for _ in range(4):
            team.any([], f"series {len(results)}")
            habit()
        team.any([], f"series {len(results)}")
        return surprise()

    results = {}
    results["nan"] = after(lambda: add(1.0), lambda: add([1.0, np.nan][index]))
    results["other sum"] = after(lambda: add(1.0), lambda: add(2.0, 3))
    results["message"] = after(mixed, lambda: team.any([index], "flag"))
    results["more rows"] = after(mixed, lambda: mixed(rows=5000))
    results["fewer rows"] = after(lambda: mixed(rows=5000), mixed)
    results["large sum"] = after(mixed, lambda: mixed(size=2**20))
    return results


def overlapping(strategy, index):
    replicas = Replicas.of(strategy)

    def decisions(slow_below):
        with mock.patch.multiple(link, _speeds=[], _SLOW_BYTES_PER_SECOND=slow_below):
            before = Transport(replicas, kxd.Options()).overlaps
            link.measure(replicas, kxd.Options())
            choices = (kxd.Options(overlap=choice) for choice in ("auto", True, False))
            return [before, *(Transport(replicas, o).overlaps for o in choices)], link._speeds

    return decisions(0), decisions(np.inf)


def loaded_on_the_chief(strategy, index):
    def attempt(wrap, **settings):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
        optimizer, ones = keras.optimizers.SGD(0.25, **settings), [np.ones((2, 1))]

        @kxd.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)

        def train():
            # TensorFlow skips a function whose first trace made variables and then raised.
            wrap(lambda: strategy.run(step, (tf.ones((1, 2)),)))()

        if index == 0:
            model.set_weights(ones)
        before, error = model.get_weights(), outcome_of(train)
        is_untouched = np.array_equal(before, model.get_weights())
        model.set_weights(ones)
        train()
        train()
        return error, is_untouched, model.get_weights()[0].ravel().tolist()

    return [attempt(lambda call: call), attempt(tf.function, gradient_accumulation_steps=2)]


def threads(strategy, index):
    model, _ = support.pair(
        support.embedding_model, strategy=strategy, distribute_options=kxd.Options(sparse="gather")
    )
    step = kxd.function(all_sum)

    def work(steps):
        support.train(model, support.token_data(8 * steps), epochs=1)
        for _ in range(steps):
            run(strategy, step, tf.ones(2))
        return thread_count()

    return -work(5) + work(100)


def long_step(strategy, index):
    @kxd.function(distribute_options=kxd.Options(timeout=3))
    def step(x, seconds):
        def pause(x, seconds):
            time.sleep(float(seconds))
            return x

        late = tf.numpy_function(pause, [all_sum(x), seconds], x.dtype)
        return all_sum(tf.reshape(late, []))

    with mock.patch("warnings.warn"):
        step.explain(tf.constant(1.0), tf.constant(0.0))
        patient = kxd.function(all_sum)
        run(strategy, patient, tf.constant(1.0))  # The workers start together.
        return [float(run(strategy, step, tf.constant(1.0), tf.constant(s))) for s in (0.0, 4.0)]


def differences(strategy, index):
    add, gather = kxd.function(all_sum), kxd.function(all_gather)
    add_two = kxd.function(lambda a, b: (all_sum(a), all_sum(b)))
    picked = kxd.function(lambda x: all_sum(tf.boolean_mask(x, x > 0)))
    run(strategy, picked, tf.ones(3))
    cases = {
        "size": (add, tf.ones(2 + index)),
        "shape": (add, tf.ones([(2, 3), (3, 2)][index])),
        "dtype": (add, tf.ones(2, ["float32", "float64"][index])),
        "kind": ([add, gather][index], tf.ones(2)),
        "rows": (gather, tf.ones((2, 4 + index))),
        "packed": (add_two, tf.ones(2 + index), tf.ones(3 - index)),
        "data": (picked, tf.constant([1.0, 1.0, index])),
    }
    results = {name: outcome_of(run, strategy, *case) for name, case in cases.items()}
    for name, step in {"sum": add, "gather": gather}.items():
        for _ in range(16):
            run(strategy, step, tf.ones((2, 2)))
        results[f"foreseen {name}"] = outcome_of(
            run, strategy, step, tf.ones((2 >> index, 2 << index))
        )
    message = Team(2, index, 60).any, [False], "end"
    results["steps"] = outcome_of(*(message if index else (run, strategy, add, tf.ones(2))))
    return results


def other_errors(strategy, index):
    def fail(error):
        with watchdog.watching():
            raise error

    return [
        outcome_of(fail, tf.errors.InvalidArgumentError(None, None, "no collective of that name")),
        outcome_of(fail, tf.errors.UnavailableError(None, None, "the data's server is down")),
    ]


def on_cards(card):
    """Has the replicas seem to be on a GPU. On a CPU, NCCL's collectives run as rings."""
    nccl._groups.clear()
    return mock.patch.object(devices, "hardware", PlayedGpus(card, host_too=True))


def rounding(strategy, index):
    def weights(agrees):
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.01)
        keras.utils.set_random_seed(0)
        with on_cards("card"), other_kernels(agree_on_rounding if agrees else None):
            model = kxd.accelerate(support.mlp())
            model.compile(optimizer, "mse", jit_compile=False)
            support.train(model, epochs=1)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    return weights(True), weights(False)


def large_messages(strategy, index):
    team, values = Team(2, index, 60), tf.range(3000 + 2000 * index)
    with mock.patch.multiple(teams, _LONGEST_PART=4096, _LARGEST_TENSORS=20_000):
        received = [own[0].numpy() for own in team.gather_tensors([values], "predictions")]
        too_large = outcome_of(team.gather_tensors, [values, values[:1]], "predictions")
    return received, too_large


def choices(strategy, index):
    def choice(card, implementation=None, collective="auto"):
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=implementation or type(RING).AUTO
        )
        with (
            on_cards(card),
            mock.patch.object(strategy.extended, "_communication_options", options),
        ):
            transport = Transport(Replicas.of(strategy), kxd.Options(collective=collective))
            graph = tf.function(transport.sum).get_concrete_function([tf.ones(2)])
            assert graph([tf.ones(2)])[0].numpy().tolist() == [2, 2]
        nodes = [n for f in graph.graph.as_graph_def().library.function for n in f.node_def]
        sums = [node for node in nodes if node.op == "CollectiveReduceV2"]
        return min(node.attr["communication_hint"].s.decode() for node in sums)

    return {
        "own cards": choice(f"card {index}"),
        "one card": choice("card"),
        "ring on the strategy": choice(f"card {index}", RING),
        "nccl in the options": choice(f"card {index}", RING, "nccl"),
        "nccl on one card": outcome_of(choice, "card", None, "nccl"),
    }


def instead_of_nccl(stand_in):
    """Has `stand_in(flat)` run in place of NCCL's kernel."""
    real = collectives.Group.run

    def run(group, kind, device, flat, lane=0):
        if group.implementation == "nccl":
            return tf.numpy_function(stand_in, [flat], flat.dtype)
        return real(group, kind, device, flat, lane)

    return mock.patch.object(collectives.Group, "run", run)


def stuck_bootstrap(strategy, index):
    step = kxd.function(all_sum, distribute_options=kxd.Options(timeout=3))
    with on_cards(f"card {index}"), instead_of_nccl(lambda flat: threading.Event().wait()):
        step.explain(tf.ones(2))
        Team(2, index, 60).any([False], "start")
        return outcome_of(run, strategy, step, tf.ones(2))


def aborted_sum(strategy, index):
    def half_summed(flat):
        if flat[0] == 2:
            tf_private.context().abort_collective_ops(tf.errors.UNAVAILABLE, "no heartbeat")
            return flat
        return flat * 2

    with strategy.scope():
        weight = tf.Variable([0.0, 0.0])
    step = kxd.function(lambda gradient: weight.assign_add(all_sum(gradient)))
    with on_cards(f"card {index}"), instead_of_nccl(half_summed):
        run(strategy, step, tf.ones(2))
        Team(2, index, 60).any([False], "start")
        # Only worker 0 aborts, so that worker 1 cannot cut short its roll call.
        error = outcome_of(run, strategy, step, tf.ones(2) * (2 - index))
    return error, weight.numpy().tolist()


def stopped_peer(strategy, index):
    step = kxd.function(all_sum, distribute_options=kxd.Options(timeout=3))
    with strategy.scope():
        step.explain(tf.ones(2))
    Team(2, index, 60).any([False], "start")
    for _ in range(2):
        run(strategy, step, tf.ones(2))
    if index:
        os.kill(os.getpid(), signal.SIGSTOP)
    return outcome_of(run, strategy, step, tf.ones(2))


def main(folder, *names):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = Replicas.of(strategy).worker_index
    results = {}
    for name in names:
        print("running", name, flush=True)
        with strategy.scope():
            results[name] = globals()[name](strategy, index)
    save_result(Path(folder), index, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
