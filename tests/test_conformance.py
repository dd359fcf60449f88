"""Runs the matrix against stock Keras on one device with dense gradients."""

import contextlib
import dataclasses
import functools
import itertools
import os
import warnings

import keras
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from tests import dry_run, lean, support
from tests.matrix import CASES, FAMILIES, OPTIMIZERS

# Replicas, jit_compile, and the collective of the GPUs that they play in a dry run.
SETUPS = {
    "2 replicas": (2, "auto", None),
    "3 GPUs, NCCL": (3, "auto", "nccl"),
    "3 GPUs, ring": (3, "auto", "ring"),
    "3 replicas, no XLA": (3, False, None),
    "5 replicas": (5, "auto", None),
    "no strategy": (0, "auto", None),
    "2 replicas, micro-batches": (2, "auto", None),
    "2 replicas, recomputed": (2, "auto", None),
    "2 replicas, in parts": (2, "auto", None),
    "2 replicas, sharded": (2, "auto", None),
    "3 GPUs, sharded": (3, "auto", "nccl"),
}
PLANS = {"2 replicas, micro-batches": lean.MICRO_BATCHES, "2 replicas, recomputed": lean.RECOMPUTED}
SHARDED = {"2 replicas, sharded", "3 GPUs, sharded"}
# Steps that need a GPU's value on the host, and what for.
WAITS = {
    "accumulation, dense": "whether to exchange",
    "accumulation, gathered": "whether to exchange",
    "steps_per_execution, gathered": "whether to exchange",
    "in_a_loop": "whether its loop of exchanges goes on",
    "critic steps in a loop": "whether its loop of exchanges goes on",
    "padding skipped": "the shape of its next piece",
    "py_function": "its argument",
    **dict.fromkeys(
        ("a size from the data", "strings", "strings of any length, RNN", "ragged", "sparse"),
        "sizes that depend on the data",
    ),
    "the replica's id, read and not used": "the size of `tf.unique`",
    "tracker in a tf.function": "a log of int32, which lives on the host",
}
# Their authors have chosen operations that GPUs lack.
ON_THE_HOST = {
    "py_function": ["EagerPyFunc"],
    "strings": ["RaggedTensorToTensor"],
    "strings of any length, RNN": ["RaggedTensorToTensor"],
}
# These run in most set-ups, and on the oldest and the newest versions.
CROSS_SECTION = {
    "loss scaling, gathered",
    "mask",
    "last batch of one row",
    "synchronised batch norm",
    "GAN",
    "simclr",
    "in_a_loop",
    "strings",
    "steps_per_execution",
    "generator",
}
# Routes and uneven shards end where the optimizer begins, so one of each kind is enough for them.
ONE_OF_EACH_KIND = {"sgd", "adagrad", "adam", "global_clipnorm", "accumulation", "loss scaling"}
ON_CPU_ROUTES = {"LSTM", "unpacked tensors", "depthwise and pooling", "depthwise, no padding"}
ON_LEAN_PLANS = {"loss scaling, gathered", "mask", "synchronised batch norm", "GAN", "simclr"}
ON_SHARDS = CROSS_SECTION - {"generator", "strings"}
QUICK = CROSS_SECTION | {"adam, dense", "accumulation, gathered", "contrastive", "loss_is_scaled"}


def compiled(case, wrap=lambda model: model, **settings):
    keras.utils.set_random_seed(0)
    model = wrap(case.model())
    arguments = case.compile()
    if case.optimizer:
        arguments.update(optimizer=case.optimizer(), loss=case.loss)
    model.compile(**arguments, **settings)
    return model


def outcome(model, case):
    """Trains, and returns everything that a user could look at."""
    batch_logs = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch_logs.append(dict(logs))
    )
    arguments = {"epochs": 2, "shuffle": False, "verbose": 0, **case.data(), **case.fit()}
    arguments["callbacks"] = [*arguments.get("callbacks", []), recorder]
    history = model.fit(**arguments).history
    results = {"history": history, "batches": batch_logs, "state": support.state_of(model)}
    if case.infers:
        results["evaluate"] = model.evaluate(**case.data(), verbose=0, return_dict=True)
        data = case.data()
        results["predict"] = model.predict(data["x"], data.get("batch_size"), verbose=0)
    return results


@functools.cache
def oracle(name):
    case = dataclasses.replace(CASES[name], data=CASES[name].oracle_data or CASES[name].data)
    with support.dense_gradients(), warnings.catch_warnings(action="ignore"):
        model = compiled(case)
        model.jit_compile = False  # On a GPU, Keras would try to compile every case.
        if "schedule free" in name:  # Built during a trace, it would lose its first momenta.
            model.optimizer.build(model.trainable_weights)
        return outcome(model, case)


def setups_for(name):
    """A case runs where it is most likely to fail. The cross-section covers the set-ups."""
    optimizer, _, route = name.rpartition(", ")
    if os.environ.get("KXD_TEST_SETUPS") == "all":
        return set(SETUPS)
    if name in CROSS_SECTION:
        unlike = set() if name in ON_LEAN_PLANS else {*PLANS, "2 replicas, in parts"}
        unlike |= set() if name in ON_LEAN_PLANS else {"3 GPUs, ring", "3 replicas, no XLA"}
        if name == "mask":  # Its only product gives the logits, so nothing is worth recomputing.
            unlike.add("2 replicas, recomputed")
        unlike |= SHARDED - {"2 replicas, sharded"} if name in ON_SHARDS else SHARDED
        return set(SETUPS) - {"no strategy" if name in FAMILIES else "5 replicas"} - unlike
    if optimizer in OPTIMIZERS:
        is_routed = route == "gathered" and optimizer in ONE_OF_EACH_KIND
        if route == "dense" and name not in QUICK:
            return {"3 GPUs, ring"}
        return {"2 replicas", "3 GPUs, NCCL"} if is_routed else {"2 replicas"}
    if name == "padding skipped":
        return {"5 replicas", "3 GPUs, ring", "2 replicas, sharded"}
    if name in ON_CPU_ROUTES:
        return {"2 replicas"}
    if name in ("own largest error", "a maximum before a cut"):
        return {"3 GPUs, NCCL", "2 replicas, micro-batches"}
    hardest = "5 replicas" if name in FAMILIES else "3 GPUs, NCCL"
    return {hardest, "2 replicas"} if name in QUICK else {hardest}


def runs():
    for name, setup in itertools.product(CASES, SETUPS):
        marks = [] if setup == "2 replicas" and name in QUICK else [pytest.mark.slow]
        marks += [pytest.mark.xdist_group(name)]  # One process computes a case's oracle.
        marks += [pytest.mark.versions] if name in CROSS_SECTION else []
        marks += [pytest.mark.gpu_path] if SETUPS[setup][2] else []
        if setup in setups_for(name):
            yield pytest.param(name, setup, id=f"{name}-{setup}", marks=marks)


@pytest.mark.parametrize(("name", "setup"), list(runs()))
def test_replicas_train_as_one_device(name, setup):
    replicas, jit_compile, collective = SETUPS[setup]
    case, expected = CASES[name], oracle(name)
    is_sharded = setup in SHARDED
    options = kxd.Options(**case.options, shard="weights" if is_sharded else None)
    strategy = support.mirrored(replicas) if replicas else tf.distribute.get_strategy()
    with (
        dry_run.gpus(collective) if collective else contextlib.nullcontext(),
        dry_run.steady_steps() if collective else contextlib.nullcontext() as steps,
        lean.planned(PLANS[setup]) if setup in PLANS else contextlib.nullcontext() as plans,
        lean.in_parts() if setup.endswith("in parts") else contextlib.nullcontext(),
        lean.finely_sharded() if is_sharded else contextlib.nullcontext(),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        with strategy.scope():
            model = compiled(
                case, kxd.accelerate, jit_compile=jit_compile, distribute_options=options
            )
        actual = outcome(model, case)

    for part in expected:
        support.assert_close(actual[part], expected[part])
    support.assert_replicas_identical(model)
    if setup in PLANS and name in ON_LEAN_PLANS:
        assert any(plan.recomputed or plan.micro_batches > 1 for plan in plans)
    ours = [str(w.message) for w in caught if "keras_xla_dist" in w.filename]
    ours = [message for message in ours if "ran out of data" not in message]  # That is Keras's.
    assert [message for message in ours if not case.warns or case.warns not in message] == []
    if case.warns and replicas and jit_compile:
        assert any(case.warns in str(warning.message) for warning in caught)
    if collective and not is_sharded:
        dry_run.assert_fit_for_gpus(name, steps, name in WAITS, ON_THE_HOST.get(name, ()))
