"""The steady step of small models that are not language models, in many ways."""

import itertools
from typing import Any

from benchmarks import frameworks
from benchmarks.suite import Entry, Suite, Tick, Trainer
from benchmarks.suites.workloads import WORKLOADS, Workload

STEPS_PER_EXECUTION = 16
CONTENDERS = {
    "kxd": "This package",
    "kxd-function": "`kxd.function` in a custom loop",
    "kxd-spe": f"This package, `steps_per_execution={STEPS_PER_EXECUTION}`",
    "kxd-sharded": 'This package, `shard="optimizer"`',
    "kxd-overlap": "This package, `overlap=True`",
    "kxd-cache": "This package, empty cache",
    "kxd-warm": "This package, the cache that `kxd-cache` filled",
    "kxd-workers": "This package, two workers",
    "stock": "Stock Keras",
    "autocluster": "Stock Keras, XLA auto-clustering",
    "tf-keras": "tf-keras",
    "tf-keras-xla": "tf-keras with XLA, which needs GPUs",
    "tf-keras-workers": "tf-keras, two workers",
    "hand-split": "Custom loop, passes compiled by hand",
    "jax": "Keras on JAX",
    "jax-spe": f"Keras on JAX, `steps_per_execution={STEPS_PER_EXECUTION}`",
    "torch": "PyTorch",
    "torch-compile": "PyTorch, compiled",
    "one-device": "One device with XLA, the whole batch",
}
OPTIONS = {"kxd-sharded": {"shard": "optimizer"}, "kxd-overlap": {"overlap": True}}


def custom_loop(name: str, strategy: Any, model: Any, workload: Workload) -> Trainer:
    import tensorflow as tf

    import keras_xla_dist as kxd

    def gradients(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / workload.batch
        return loss, tape.gradient(loss, model.trainable_weights)

    def step(x: Any, y: Any) -> Any:
        # A compiled function is tied to one device's variables, so each replica needs its own.
        compute = tf.function(gradients, jit_compile=True) if name == "hand-split" else gradients
        loss, grads = compute(x, y)
        model.optimizer.apply(grads, model.trainable_weights)
        return loss

    if name == "kxd-function":
        step = kxd.function(step)
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)
    dataset = tf.data.Dataset.from_tensor_slices(workload.data()).batch(workload.batch, True)
    batches = list(strategy.experimental_distribute_dataset(dataset))
    run = tf.function(
        lambda batch: tf.add_n(strategy.experimental_local_results(strategy.run(step, batch)))
    )

    def train(calls: int, tick: Tick) -> None:
        for batch in itertools.islice(itertools.cycle(batches), calls):
            tick(float(run(batch)))

    return Trainer(train, workload.steps, warm_up=workload.steps)


def sum_densely(optimizer: Any) -> None:
    """XLA cannot compile the gather of a sparse gradient."""
    import tensorflow as tf

    aggregate = optimizer.aggregate_gradients
    optimizer.aggregate_gradients = lambda pairs: aggregate(
        [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
    )


def trainer(entry: Entry) -> Trainer:
    """Returns a contender whose first epoch warms up, and whose later epochs are the rounds."""
    name, workload = entry.name, entry.job
    if name.startswith("torch"):
        from benchmarks.suites import torch_networks

        return torch_networks.trainer(name, workload)
    keras, strategy = frameworks.start_keras(name)
    steps_per_call = STEPS_PER_EXECUTION if name.endswith("-spe") else 1
    settings: dict[str, Any] = {"steps_per_execution": steps_per_call}
    with strategy.scope():
        model, optimizer = workload.model(keras), workload.make_optimizer(keras)
        if name.startswith("kxd") and name != "kxd-function":
            import keras_xla_dist as kxd

            options = kxd.Options(**entry.options | OPTIONS.get(name, {}))
            kxd.accelerate(model, distribute_options=options)
        elif name.startswith("tf-keras") or name == "one-device":
            settings["jit_compile"] = name in ("tf-keras-xla", "one-device")
        if name == "tf-keras-xla":
            sum_densely(optimizer)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=[], **settings)
    if name in ("hand-split", "kxd-function"):
        return custom_loop(name, strategy, model, workload)
    (x, y), epoch = workload.data(), workload.steps // steps_per_call

    def train(calls: int, tick: Tick) -> None:
        sizes = {"batch_size": workload.batch, "epochs": calls // epoch}
        frameworks.fit(keras, model, tick, x=x, y=y, **sizes)

    return Trainer(train, epoch, warm_up=epoch, steps_per_call=steps_per_call)


def applies(contender: str, workload: str) -> bool:
    if workload.startswith("distilbert"):
        return not contender.startswith(("tf-keras", "torch"))
    if contender.endswith("-spe"):
        return workload in ("mlp", "rec-sgd", "tiny")  # Elsewhere a call's cost is negligible.
    return not contender.startswith("torch") or workload in ("bert", "mlp", "cnn")


SUITE = Suite(
    summary="the steady step of a small transformer, an MLP, a CNN and large embeddings",
    jobs=WORKLOADS,
    contenders=CONTENDERS,
    trainer=trainer,
    figures=("step_ms", "peak_mb", "start_s"),
    usual_jobs=("bert", "mlp", "cnn", "rec", "rec-sgd"),
    # All wait in memory for their turns, and these fit in 20 GB.
    usual_contenders="kxd kxd-function stock tf-keras hand-split jax torch torch-compile".split(),
    rounds=5,
    applies=applies,
)
