"""Trains in many ways under `MultiWorkerMirroredStrategy`, and saves the outcomes."""

import concurrent.futures
import re
import sys
import threading
import time
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import keras_xla_dist as kxd
from keras_xla_dist.core.comm.roll_call import RollCall
from keras_xla_dist.core.comm.transport import Transport
from keras_xla_dist.core.passes import units
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.variables import whole_values
from keras_xla_dist.integration import writes
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.model import engine_of
from tests import (
    lean,
    matrix,
    models,
    support,
    test_batch_norm,
    test_conformance,
    test_data,
    test_random_draws,
    test_sharded_weights,
    test_uneven,
    watching,
)
from tests.cluster import outcome_of, save_result
from tests.matrix import X, Y
from tests.support import state_of, train

SHARD_ENDS = [0, 11, 13, 17]


def in_scope(strategy, build=support.mlp, optimizer=lambda: keras.optimizers.SGD(0.1), **settings):
    return support.pair(build, optimizer, strategy=strategy, **settings)[0]


def shuffling(strategy, index, folder):
    seen = []

    def loss(y, y_pred):
        tf.numpy_function(lambda rows: seen.extend(rows[:, 0].tolist()), [y], [])
        return models.mean_error(y, y_pred)

    model = in_scope(strategy, lambda: models.with_loss(loss))
    keras.utils.set_random_seed(index)
    model.set_weights([weight + index for weight in model.get_weights()])
    rows = np.arange(24, dtype="float32")[:, None].repeat(2, 1)
    x = support.regression_data()[0]
    train(model, (x, rows), batch_size=12, shuffle=True)
    train(model, (tf.constant(x), rows), batch_size=12, shuffle=True)
    return {"seen": seen, "state": state_of(model)}


def drawing(strategy, index, folder):
    return test_random_draws.fitted(strategy)


def unequal_shards(strategy, index, folder):
    def own_shard(context):
        rows = slice(*SHARD_ENDS[index : index + 2])
        return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).batch(2)

    model = in_scope(strategy)
    dataset = strategy.distribute_datasets_from_function(own_shard)
    history = model.fit(dataset, epochs=2, shuffle=False, verbose=0).history
    return {"history": history, "state": state_of(model)}


def mixed_tensors(replica, step):
    """Tensors of every dtype that travels, with lengths that change and may be zero."""
    rows = [replica * 700, 3, 0][step]
    values = np.arange(rows * 3).reshape(rows, 3) + replica
    odd = np.array([np.nan, -0.0, np.inf, 1e-40][: replica + step], "float32")
    return [values.astype("float16"), values[:, 0] - 2**40, odd, values[:1] / 7]


def gathering(strategy, index, folder):
    replicas = Replicas.of(strategy)
    transport, own = Transport(replicas, kxd.Options()), range(len(replicas.devices))
    in_graph = tf.function(transport.gather, reduce_retracing=True)
    results = []
    for step in range(3):
        parts = [list(map(tf.constant, mixed_tensors(replicas.first_id + i, step))) for i in own]
        # The workers need not agree on when they trace.
        gathered = (in_graph if (index + step) % 2 else transport.gather)(parts)
        results.append(tf.nest.map_structure(np.asarray, gathered))
    return results


def overflow(strategy, index, folder):
    keras.config.set_dtype_policy("mixed_float16")
    model = in_scope(strategy)
    keras.config.set_dtype_policy("float32")
    before, y = model.get_weights(), 0.01 * Y[:12]
    y[-1] = 1e4
    model.train_on_batch(0.01 * X[:12], y)
    return {
        "before": before,
        "after": model.get_weights(),
        "scale": model.optimizer.dynamic_scale.numpy(),
    }


def lone_fallback_and_retrace(strategy, index, folder):
    def retrace(epoch, logs):
        if index == 0:
            model.make_train_function(force=True)

    model = in_scope(strategy, lambda: doubling_model(pinned=index == 1))
    history = train(model, (X, Y), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=retrace)])
    return {"history": history, "state": state_of(model)}


class HostOn(keras.layers.Layer):
    """Doubles its input, outside XLA if `pinned`."""

    def __init__(self, pinned):
        super().__init__()
        self.pinned = pinned

    def call(self, x):
        with tf.device("CPU:0" if self.pinned else None):
            return x * 2


def doubling_model(pinned):
    return support.sequential(keras.layers.Dense(6, "tanh"), HostOn(pinned))


def callbacks(strategy, index, folder):
    own = folder / f"worker{index}"
    own.mkdir()

    def stop_alone(batch, logs):
        model.stop_training |= index == 1 and model.optimizer.iterations.numpy() == 11

    model = in_scope(strategy)
    chosen = [
        keras.callbacks.ModelCheckpoint(own / "model.keras"),
        keras.callbacks.CSVLogger(own / "log.csv"),
        keras.callbacks.TensorBoard(own / "board"),
        keras.callbacks.ReduceLROnPlateau("val_loss", 0.5, patience=1, min_delta=10),
        keras.callbacks.LambdaCallback(on_train_batch_end=stop_alone),
        kxd.callbacks.XLAMonitor(),
        kxd.callbacks.ReplicaCheck(every=2),
        kxd.callbacks.GradientNorms(),
    ]
    history = train(model, epochs=9, validation_data=(X[:8], Y[:8]), callbacks=chosen, verbose=2)
    model.save_weights(folder / "shared.weights.h5")
    return {
        "history": history,
        "state": state_of(model),
        "files": sorted(p.name for p in own.iterdir()),
    }


def mismatches(strategy, index, folder):
    def fit(**settings):
        return train(in_scope(strategy, **settings))

    def stream(*sizes):
        return ((X[:size], Y[:size]) for size in sizes)

    model, (x, y) = in_scope(strategy), support.regression_data(20 if index else 32)
    calls = {
        "options": lambda: fit(distribute_options=kxd.Options(sparse=["gather", "dense"][index])),
        "layers": lambda: fit(
            build=lambda: support.sequential(keras.layers.Dense(3, ["tanh", "relu"][index]))
        ),
        "loss": lambda: fit(loss=["mse", "mae"][index]),
        "loss's setting": lambda: fit(loss=keras.losses.Huber(1.0 + index)),
        "epochs": lambda: train(model, epochs=1 + index),
        "batch_size": lambda: train(model, batch_size=8 + index),
        "rows in fit": lambda: train(model, (x, y)),
        "rows in predict": lambda: model.predict(x, verbose=0),
        "values in predict": lambda: model.predict(X + index, verbose=0),
        "rows of a batch": lambda: model.evaluate(stream(8, 8, 8 - index), verbose=0),
        "length of a stream": lambda: model.evaluate(stream(*[8] * (3 + index)), verbose=0),
    }
    return {name: outcome_of(call) for name, call in calls.items()}


class Watched(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        self.reads = []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.reads.append(threading.current_thread())
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


def reading(strategy, index, folder):
    model, dataset = in_scope(strategy), Watched()
    # Keras reads a few batches for their shapes, before training begins.
    begin = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epoch == 1 and dataset.reads.clear()
    )
    model.fit(dataset, epochs=3, callbacks=[begin], verbose=0)
    x = np.zeros((2**21, 4))  # Keras casts it with NumPy, whose memory Python can trace.
    tracemalloc.start()
    model.fit(x, x[:, :2], batch_size=8, steps_per_epoch=2, verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    on_main_thread = [thread is threading.main_thread() for thread in dataset.reads]
    return {"on main thread": on_main_thread, "memory": peak / x.nbytes}


def edge_data(strategy, index, folder):
    model = in_scope(strategy)
    gaps = test_data.stream(0, 8, 8, 16, 16)
    outcome = {"gaps": [model.fit(gaps, **test_data.QUIET).history, state_of(model)]}
    model = in_scope(strategy, test_data.classifier, loss="sparse_categorical_crossentropy")
    rows = tf.data.Dataset.from_tensor_slices((test_data.X[:17], test_data.LABELS[:17]))
    shards = strategy.distribute_datasets_from_function(lambda _: rows.shard(2, index).batch(4))
    history = model.fit(shards, **test_data.WEIGHTED).history
    return {**outcome, "class_weight": [history, state_of(model)]}


def folders(strategy, index, folder):
    model, nested = in_scope(strategy), folder / "new" / "nested"
    model.save(nested, zipped=False)
    (nested / f"notes{index}.txt").touch()
    model.save(nested, zipped=False)
    return model.get_weights()


def two_threads(strategy, index, folder):
    model, errors = in_scope(strategy), []

    def intrude(logs):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            errors.append(repr(pool.submit(model.predict, X, verbose=0).exception()))

    callback = keras.callbacks.LambdaCallback(on_predict_begin=intrude)
    predictions = model.predict(X, verbose=0, callbacks=[callback])
    return errors, predictions, model(X).numpy()


def text(strategy, index, folder):
    from tests import test_keras_nlp as nlp

    with strategy.scope():
        keras.utils.set_random_seed(0)
        model = kxd.accelerate(nlp.classifier())
        model.compile(optimizer=keras.optimizers.SGD(0.1))
    return {"history": nlp.fit(model, nlp.TEXTS, nlp.LABELS), "state": model.get_weights()}


def sharded(strategy, index, folder):
    """Trains with a backup and a checkpoint, then resumes from a file that only the chief reads."""

    def make():
        options = kxd.Options(shard="optimizer", bucket_bytes=2**15, overlap=True)
        return in_scope(strategy, wide, matrix.adam(clipnorm=1.0), distribute_options=options)

    model, path = make(), folder / "sharded.weights.h5"
    chosen = [
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
        keras.callbacks.BackupAndRestore(folder / "sharded backup", save_freq=2),
        kxd.callbacks.ReplicaCheck(),
    ]
    train(model, callbacks=chosen, epochs=1)
    model = make()
    if index == 0:
        model.load_weights(path)
    model.test_on_batch(X[:8], Y[:8])  # Only the chief has built its optimizer by now.
    moment = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: index == 0 and forget_momentum(model)
    )
    train(model, epochs=1, callbacks=[moment])
    model.save(folder / f"sharded{index}.keras")
    state = state_of(model)
    alone = folder / "alone.keras"
    lone = outcome_of(model.save, alone) if index == 0 else outcome_of(train, model)
    return {"state": state, "lone": lone, "files": list(folder.glob("*alone*"))}


def sharded_weights(strategy, index, folder):
    """Each worker draws its own weights. Later only the chief loads, and one worker calls alone."""

    def make():
        keras.utils.set_random_seed(index)
        with kxd.sharded(strategy):
            model = kxd.accelerate(with_a_table())
            model.compile(matrix.adam(global_clipnorm=1.0)(), "mse")
        return model

    model, path, data = make(), folder / "weights.weights.h5", support.token_data(23, 5, 2001)
    outcome = {"born": model.get_weights()}
    chosen = [
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
        keras.callbacks.BackupAndRestore(folder / "weights backup", save_freq=2),
        kxd.callbacks.ReplicaCheck(),
    ]
    with mock.patch.object(units, "_SMALLEST_UNIT", 1):
        train(model, data, callbacks=chosen, epochs=1)
    model = make()
    if index == 0:
        model.load_weights(path)
    train(model, data, epochs=1)
    with mock.patch.object(whole_values, "_BYTES_AT_A_TIME", 2**13):
        model.save(folder / f"weights{index}.keras")
    outcome |= {"state": state_of(model), "call": model(data[0]).numpy()}
    alone = model if index == 0 else lambda _: train(model, data)
    return outcome | {"lone": outcome_of(alone, data[0])}


def sharded_loop(strategy, index, folder):
    """After the loop, all workers add to a value that only the chief was given."""
    with lean.finely_sharded():
        outcome, _ = test_sharded_weights.custom_loop(kxd.sharded(strategy), strategy, kxd.function)
        with kxd.sharded(strategy):
            table = tf.Variable(tf.zeros((7, 2)))
    if index == 0:
        table.assign(tf.ones((7, 2)))
    table.assign_add(tf.fill((7, 2), 4.0)), table.assign_sub(tf.fill((7, 2), 2.0))
    return {"loop": outcome, "table": table.numpy()}


def frozen_on_the_chief(strategy, index, folder):
    """A custom loop trains beside a weight that it only reads, whole or sharded."""

    def step_after_a_load(scope, loaders):
        with scope:
            base, adapter = tf.Variable(tf.zeros((99, 99))), tf.Variable(0.0)
        if index in loaders:
            base.assign(tf.ones((99, 99)))
        step = kxd.function(lambda: adapter.assign_add(tf.reduce_max(base), read_value=False))
        return outcome_of(lambda: (strategy.run(step), adapter.numpy())[1])

    scopes = strategy.scope, lambda: kxd.sharded(strategy)
    outcomes = [step_after_a_load(s(), loaders) for s in scopes for loaders in ([0], [0, 1, 2])]
    return {"steps": outcomes}


def with_a_table():
    inner = (keras.layers.Dense(n, "tanh") for n in (67, 71, 67))
    middle = keras.layers.Embedding(2001, 3), keras.layers.Flatten(), *inner
    return support.sequential(*middle, shape=(5,), dtype="int32")


def within_a_limit(strategy, index, folder):
    """Only a sharded optimizer and a divided step fit together."""
    data, rows = support.regression_data(2 * 1025), {"batch_size": 1025}
    model = in_scope(strategy, wide, matrix.adam())
    least = kxd.explain(model, *data, **rows, memory_limit=1024).memory.total
    kxd.accelerate(model, distribute_options=kxd.Options(memory_limit=least + 20_000))
    history = train(model, data, **rows, epochs=1)
    memory = kxd.explain(model, *data, **rows).memory
    return {"history": history, "state": state_of(model), "memory": memory}


def forget_momentum(model):
    momentum = next(v for v in model.optimizer.variables if v.shape == (67, 71))
    momentum.assign(tf.zeros(momentum.shape))


def wide():
    return support.sequential(*(keras.layers.Dense(n, "tanh") for n in (67, 71, 67)))


def accumulating(strategy, index, folder):
    model = in_scope(strategy, optimizer=matrix.adam(gradient_accumulation_steps=4))
    path = folder / "step{batch}.weights.h5"
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=5)
    history = train(model, batch_size=4, epochs=1, callbacks=[saver, kxd.callbacks.XLAMonitor()])

    def save_alone(batch, logs):
        if index == 0:
            model.save_weights(folder / "by a callback.weights.h5")

    own = [
        keras.callbacks.LambdaCallback(on_train_batch_end=save_alone),
        kxd.callbacks.XLAMonitor(),
    ]
    later = train(model, batch_size=8, epochs=1, callbacks=own)
    outcome = {"state": state_of(model), "seen": []}

    def read_alone(batch, logs):
        if (index, batch) == (1, 1):
            outcome["seen"].append(state_of(model))

    def save_out_of_sight(batch, logs):
        if batch == 4:
            save_alone(batch, logs)

    hooks = {"on_train_batch_begin": read_alone, "on_train_batch_end": save_out_of_sight}
    own[0] = keras.callbacks.LambdaCallback(**hooks)
    last = train(model, batch_size=4, epochs=1, callbacks=own)
    moved = [own["bytes_exchanged"][0] for own in (history, later, last)]
    return {**outcome, "bytes": moved, "last state": state_of(model)}


def rounds(strategy, index, folder):
    """Lists the collectives of steady steps, as TensorFlow's profiler has seen its kernels run."""

    def profiled(call, hook, model, data):
        place = folder / f"profile {index} {len(outcome)}"

        def switch(batch, logs):
            if batch == 4:
                tf.profiler.experimental.start(str(place))
            elif batch == 5:
                time.sleep(0.5)  # A kernel's record is closed after it has handed on its result.
                tf.profiler.experimental.stop()

        callback = keras.callbacks.LambdaCallback(**{hook: switch})
        getattr(model, call)(*data, batch_size=4, verbose=0, callbacks=[callback])
        return collectives_in(place)

    def looking_up():
        layers = keras.layers.Embedding(12, 3), keras.layers.Flatten()
        normalising = keras.layers.BatchNormalization(synchronized=True)
        return support.sequential(*layers, normalising, shape=(5,), dtype="int32")

    outcome, tokens = {}, support.token_data(28, 5)
    model = in_scope(strategy, looking_up, distribute_options=kxd.Options(sparse="gather"))
    outcome["fit"] = profiled("fit", "on_train_batch_begin", model, tokens)
    outcome["evaluate"] = profiled("evaluate", "on_test_batch_begin", model, tokens)
    report = kxd.explain(model, *tokens, batch_size=4, analyze_memory=False)
    outcome["exchanges"] = sum(part.kind == "exchange" for part in report.parts)
    return outcome


def collectives_in(folder):
    space = xplane_pb2.XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes())
    names = (
        plane.event_metadata[event.metadata_id].name
        for plane in space.planes
        for line in plane.lines
        for event in line.events
    )
    return [name.rpartition(":")[2] for name in names if re.search(r":Collective\w+V2$", name)]


def own_step():
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    return OwnStep([keras.Input((4,)), keras.layers.Dense(2)])


def trained_file(build, path):
    """Has a stock model make a step at a rate of its own, and save."""
    _, oracle = support.pair(build, matrix.adam())
    oracle.optimizer.learning_rate = 0.02
    oracle.train_on_batch(X[8:16], Y[8:16])
    oracle.save_weights(path)
    return oracle


def change_and_train(model, path, is_changer):
    """Changes a model in every way between steps, and returns its state after each."""

    def change(*_, **__):
        if is_changer:
            model.weights[0].assign(model.weights[0] * 0.5)
            model.optimizer.learning_rate = model.optimizer.learning_rate * 0.9

    def fit(**hooks):
        train(model, callbacks=[keras.callbacks.LambdaCallback(**hooks)])

    def step():
        model.train_on_batch(X[:8], Y[:8])

    def load():
        model.load_weights(path)

    def beneath_keras():
        model.optimizer.variables[-1].value.assign(tf.ones(2))

    halve, states = tf.function(lambda: model.weights[-1].assign(model.weights[-1] / 2)), []
    for alone, together in [
        (load, step),
        (change, step),
        (beneath_keras, step),
        *[(halve, step)] * 2,  # The second time, no Python runs.
        (load, step),
        (lambda: model.set_weights([w + 0.1 for w in model.get_weights()]), step),
        (change, lambda: fit(on_train_batch_end=change)),
        (load, lambda: fit(on_epoch_begin=change, on_epoch_end=change, on_train_end=change)),
    ]:
        if is_changer:
            alone()
        together()
        states.append(state_of(model))
    return states


def changes_on_the_chief(strategy, index, folder):
    states = {}
    for build in (support.mlp, own_step):
        trained_file(build, path := folder / f"start{index}.weights.h5")
        model = in_scope(strategy, build, matrix.adam())
        states[build.__name__] = change_and_train(model, path, index == 0)
    return states


def changes_elsewhere(strategy, index, folder):
    def counting(**hooks):
        """Returns the number of messages between the starts of two steps."""
        marks = []
        mark = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: marks.append(spy.call_count), **hooks
        )
        with mock.patch.object(RollCall, "gather", autospec=True, side_effect=gather) as spy:
            train(model, batch_size=4, epochs=1, callbacks=[mark])
            before = spy.call_count
            with mock.patch.object(writes, "checksum", side_effect=AssertionError):
                model.train_on_batch(X[:4], Y[:4])
        return marks[-1] - marks[-2], spy.call_count - before

    def set_rate(batch, logs):
        model.optimizer.learning_rate = 0.01 * (batch + 1)

    def late(batch, logs):
        if index == 0 and batch == 4:  # The other worker foresees this step's sum.
            model.optimizer.learning_rate = 0.5

    gather, outcome = RollCall.gather, {}
    trained_file(support.mlp, path := folder / f"start{index}.weights.h5")
    model = in_scope(strategy, optimizer=matrix.adam())
    if index == 1:
        model.load_weights(path)
    outcome["lone load"] = outcome_of(model.train_on_batch, X[:4], Y[:4])
    if index == 0:
        model.load_weights(path)
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)
    model.train_on_batch(X[:4], Y[:4])
    if index == 1:
        model.weights[0].assign(model.weights[0] + 1)
    model.train_on_batch(X[:4], Y[:4])
    outcome["state"] = state_of(model)
    outcome["messages"] = [counting(), counting(on_train_batch_end=set_rate)]
    before = model.optimizer.iterations.numpy()
    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=late)
    outcome["late"] = outcome_of(lambda: train(model, batch_size=4, callbacks=[callback]))
    outcome["steps"] = model.optimizer.iterations.numpy() - before
    return outcome


def direct_steps(strategy, index, folder):
    trained_file(support.mlp, path := folder / f"start{index}.weights.h5")
    rows = slice(4 * index, 4 * index + 4)
    data, outcome = (tf.constant(X[rows]), tf.constant(Y[rows])), {}
    for name, wrap in (("eager", lambda function: function), ("graph", tf.function)):
        model = in_scope(strategy, optimizer=matrix.adam())
        step = wrap(lambda model=model: strategy.run(model.train_step, args=(data,)))
        if index == 0:
            model.load_weights(path)
        step()
        model.optimizer.learning_rate = 0.03
        step()
        if index == 0:
            model.optimizer.learning_rate = 0.5
        error = outcome_of(step)
        model.optimizer.learning_rate = 0.04
        step()
        outcome[name] = error, state_of(model)
    return outcome


def resuming(strategy, index, folder):
    """Stops within an epoch after the best one, and goes on with a new model and new callbacks."""

    def fit(name, *more):
        own = folder / f"{name}{index}"
        own.mkdir(exist_ok=True)
        model = in_scope(strategy, optimizer=matrix.adam(), metrics=["mae"])
        backup = keras.callbacks.BackupAndRestore(own / "backup", save_freq=1)
        chosen = [backup, *watching.callbacks(own), *(make(model) for make in more)]
        history = train(model, epochs=9, callbacks=chosen)
        return watching.outcome(model, own) if index == 0 else state_of(model), history

    steady = fit("steady")
    stopped = outcome_of(fit, "resumed", lambda model: watching.stop_before(model, 10))
    return steady, stopped, fit("resumed")


UNEVEN = [[(2, 2), (2, 4)], [(3, 6)], [(1, 1)]]  # Each worker's batches.


def uneven_lengths(strategy, index, folder):
    model = in_scope(strategy, test_uneven.MODELS["transformer"], loss=test_uneven.LOSS)
    own = test_uneven.shards(*UNEVEN[index])
    model.fit(test_uneven.distributed(own, strategy), **test_uneven.QUIET)
    return state_of(model)


def stray_id(strategy, index, folder):
    model, (ids, y) = in_scope(strategy, support.embedding_model), support.token_data()
    ids[15, 0] = 12  # In the second step, on the last worker.
    errors = [outcome_of(train, model, (ids, y)), outcome_of(model.predict, ids, 8, 0)]
    train(model, (ids[:8], y[:8]), epochs=1)
    return {"errors": errors, "state": state_of(model)}


def normalising(strategy, index, folder):
    model = in_scope(strategy, test_batch_norm.normalising, lambda: keras.optimizers.SGD(0.0))
    for rows in (50, 3):
        model.train_on_batch(test_batch_norm.X[:rows], test_batch_norm.Y[:rows])
    return state_of(model)


def load_after_an_error(strategy, index, folder):
    model = in_scope(strategy, optimizer=matrix.adam(gradient_accumulation_steps=8))
    train(model, epochs=1)
    model.save_weights(path := folder / f"accumulated{index}.weights.h5")
    saved = state_of(model)
    with mock.patch.object(keras.Model, "_get_metrics_result_or_logs", side_effect=KeyError):
        outcome_of(train, model)
    was_unsettled = bool(accumulation.unsettled(engine_of(model)))
    if index == 0:
        model.load_weights(path)
    model.evaluate(X, Y, verbose=0)
    return was_unsettled, saved, state_of(model)


def conformance(name, strategy):
    case = matrix.CASES[name]
    with strategy.scope():
        model = test_conformance.compiled(
            case, kxd.accelerate, distribute_options=kxd.Options(**case.options)
        )
    return test_conformance.outcome(model, case)


def main(folder, replicas, *names):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    extended = support.collective_all_reduce_strategy.CollectiveAllReduceExtended
    # TensorFlow gives a worker without GPUs one replica, on the host's device.
    extended._initialize_local_devices = lambda self, resolver, worker: (
        tuple(f"{worker}/device:CPU:{i + 1}" for i in range(int(replicas))),
        "CPU",
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    results = {}
    for name in names:
        print("running", name, flush=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if name in matrix.CASES:
                results[name] = conformance(name, strategy)
            else:
                results[name] = globals()[name](strategy, resolver.task_id, Path(folder))
        results[f"warnings of {name}"] = [
            str(w.message) for w in caught if "keras_xla" in w.filename
        ]
    save_result(Path(folder), resolver.task_id, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
