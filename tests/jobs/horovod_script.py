"""A Horovod-style job. It saves what its collectives and its training gave."""

import os
import sys
import time
import warnings
from pathlib import Path

import keras
import tensorflow as tf

import keras_xla_dist as kxd
import keras_xla_dist.horovod as hvd
from tests import support
from tests.cluster import outcome_of, save_result, thread_count

IDS, Y = support.token_data(24)
BATCH = 8


def make_optimizer():
    return keras.optimizers.Adam(0.05, epsilon=0.01)


def train(wrap, wraps_optimizer=False, **averaging):
    keras.utils.set_random_seed(hvd.rank())
    model = support.embedding_model()
    optimizer = make_optimizer()
    if wraps_optimizer:
        optimizer = hvd.DistributedOptimizer(optimizer, **averaging)
    optimizer.build(model.trainable_weights)
    hvd.broadcast_variables(model.weights)

    @wrap
    def step(x, y, first_batch):
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(y, model(x))
        if not wraps_optimizer:
            tape = hvd.DistributedGradientTape(tape, **averaging)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        if first_batch:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)
        return hvd.oob_allreduce(loss)

    losses = []
    for start in range(0, len(IDS), BATCH):
        own = slice(start + hvd.rank(), start + BATCH, hvd.size())
        first_batch = tf.constant(start == 0) if wraps_optimizer else start == 0
        losses.append(step(IDS[own], Y[own], first_batch).numpy())
    return {"losses": losses, "weights": model.get_weights()}


def collectives():
    rank = hvd.rank()
    value, rows = tf.constant([1.0, 2.0]) * (rank + 1), tf.fill([2 - rank, 2], rank + 1.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([value, rows])
        total = tf.reduce_sum(hvd.allreduce(value) * value)
        weighted = tf.reduce_sum(hvd.allgather(rows) * [[1.0], [2.0], [3.0]]) * (rank + 1)
    results = {
        "average": hvd.allreduce(value),
        "sum": hvd.allreduce(value, op=hvd.Sum),
        "old sum": hvd.allreduce(value, False),
        "sum on a device": hvd.allreduce(value, False, "/cpu:0"),
        "named devices": hvd.allreduce(value, device_dense="/cpu:0", device_sparse="/cpu:0"),
        "all by position": hvd.allreduce(value, None, "", "", hvd.Compression.none, hvd.Sum, 2, 3),
        "sagemaker's first": hvd.allreduce(value, 0, 1),
        "sagemaker": hvd.allreduce(value, 0, 1, hvd.Compression.none, hvd.ReduceOp.SUM),
        "fp16": hvd.allreduce(
            value / 3, param_index=0, num_params=1, compression=hvd.Compression.fp16
        ),
        "integers": hvd.allreduce(tf.constant(2 * rank + 2)),
        "gathered": hvd.allgather(rows),
        "broadcast": hvd.broadcast(tf.constant([rank == 1, False]), root_rank=1),
        "allreduce gradient": tape.gradient(total, value),
        "allgather gradient": tf.convert_to_tensor(tape.gradient(weighted, rows)),
    }
    return {name: tensor.numpy() for name, tensor in results.items()}


def differences():
    rank = hvd.rank()
    cases = {
        "shape": lambda: hvd.allreduce(tf.ones([(2, 3), (3, 2)][rank])),
        "op": lambda: hvd.allreduce(tf.ones(2), op=[hvd.Average, hvd.Sum][rank]),
        "root": lambda: hvd.broadcast(tf.ones(2), rank),
        "rows": lambda: hvd.allgather(tf.ones((2, 4 + rank))),
        "compiled": kxd.function(lambda: hvd.allreduce(tf.ones(2 + rank) * 2)),
    }
    return {name: outcome_of(case) for name, case in cases.items()}


def new_threads():
    step = tf.function(lambda x: hvd.allgather(hvd.allreduce(x)))
    counts = []
    for steps in (5, 100):
        for _ in range(steps):
            step(tf.ones(2))
        counts.append(thread_count())
    return counts[1] - counts[0]


def loss_of_a_peer():
    """Rank 1 ends without a word."""
    if hvd.rank():
        time.sleep(1)  # Rank 0 may still be fetching the last sum.
        os._exit(0)
    return outcome_of(hvd.allreduce, tf.ones(2))


def main(folder):
    warnings.simplefilter("error", kxd.FallbackWarning)
    hvd.init()
    tf.config.set_visible_devices([], "GPU")
    # Like a choice of GPU, this changes the devices that the process's server must make.
    parts = [tf.config.LogicalDeviceConfiguration()] * (2 + hvd.local_rank())
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    dump = Path(folder) / f"dump{hvd.rank()}"
    os.environ["XLA_FLAGS"] += f" --xla_dump_to={dump}"
    results = {
        "places": [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()],
        "devices": sum(f"task:{hvd.rank()}/" in d.name for d in tf.config.list_logical_devices()),
        "collectives": collectives(),
        "differences": differences(),
        "new threads": new_threads(),
        "eager": train(lambda step: step),
        "tf.function": train(tf.function, wraps_optimizer=True),
        "kxd.function": train(kxd.function),
        "kxd.function, optimizer": train(kxd.function, wraps_optimizer=True, sparse_as_dense=True),
        "compiled": "".join(path.read_text() for path in dump.glob("*before_optimizations.txt")),
    }
    save_result(Path(folder), hvd.rank(), results)
    hvd.allreduce(0.0)
    save_result(Path(folder), hvd.rank(), results | {"loss of a peer": loss_of_a_peer()})


if __name__ == "__main__":
    main(*sys.argv[1:])
