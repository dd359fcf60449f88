"""One task of a cluster with parameter servers. The chief trains a sharded embedding."""

import os
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_xla_dist as kxd
from tests import support
from tests.cluster import save_result

ROWS, WIDTH = 40, 4
IDS = np.random.default_rng(0).integers(0, ROWS, (3, 6, 3))


def make_variables():
    values = np.random.default_rng(1).normal(size=(2, ROWS, WIDTH)).astype("float32")
    arrays = values[0], values[1], values[1, :WIDTH] / 2, values[0, :, 0]
    return [tf.Variable(array) for array in arrays]


def shards_of(variables):
    return [shard for variable in variables for shard in getattr(variable, "variables", [variable])]


def make_step(variables, optimizer):
    table, classes, mixing, biases = variables

    def step(ids):
        # Fixed samples, so that the result can be compared.
        samples = tf.constant([1, 7, 22, 35], tf.int64), tf.ones((6, 1)), tf.ones(4)
        with tf.GradientTape() as tape:
            hidden = tf.tanh(tf.reduce_mean(tf.nn.embedding_lookup(table, ids[:, :2]), 1) @ mixing)
            losses = tf.nn.sampled_softmax_loss(
                classes, biases, ids[:, 2:], hidden, 4, ROWS, sampled_values=samples
            )
            loss = tf.reduce_mean(losses)
        shards = shards_of(variables)
        optimizer.apply(tape.gradient(loss, shards), shards)
        return loss

    return step


def main(folder):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type != "chief":
        os.environ["XLA_FLAGS"] += f" --xla_dump_to={folder}/{resolver.task_type}"
        tf.distribute.Server(
            resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
        ).join()

    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(80, 2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    with strategy.scope():
        variables, optimizer = make_variables(), keras.optimizers.SGD(0.5)
        optimizer.build(shards_of(variables))
        model = kxd.accelerate(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))
        model.compile("sgd", "mse")
    step = kxd.function(make_step(variables, optimizer))
    run = tf.function(lambda ids: strategy.run(step, (ids,)))
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with warnings.catch_warnings(record=True, action="always") as caught:
        losses = [coordinator.schedule(run, (tf.constant(ids),)).fetch() for ids in IDS]
    try:
        support.train(model)
    except NotImplementedError as error:
        refusal = str(error)
    result = {
        "losses": losses,
        "values": [np.concatenate([s.numpy() for s in shards_of([v])]) for v in variables],
        "shards": len(shards_of(variables)),
        "report": step.explain(tf.constant(IDS[0])).to_dict(),
        "warnings": [str(w.message) for w in caught if w.category is kxd.FallbackWarning],
        "refusal": refusal,
    }
    save_result(Path(folder), 0, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
