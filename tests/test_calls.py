"""Calls that overlap: from several threads, and from the callbacks of another."""

import concurrent.futures
import threading

import keras
import pytest
import tensorflow as tf
from keras.callbacks import BackupAndRestore, LambdaCallback

import keras_xla_dist as kxd
from keras_xla_dist.integration import auto_steps
from tests import support
from tests.support import assert_close, mirrored, pair, state_of, train

X, Y = support.regression_data()
pytestmark = pytest.mark.versions


class Meet(keras.callbacks.Callback):
    """Holds each thread's loop until all are under way."""

    def __init__(self, barrier):
        super().__init__()
        self._barrier = barrier

    def on_predict_batch_begin(self, batch, logs=None):
        self._barrier.wait(120)


class Centred(keras.layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=0)


def test_threads_predict_at_once_and_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(auto_steps, "choose_steps", lambda *seconds: 3)
    barrier = threading.Barrier(4)
    model, oracle = pair(
        lambda: support.sequential(Centred(), keras.layers.Dense(3, "tanh")),
        steps_per_execution="auto",
        distribute_options=kxd.Options(collective="ring"),
    )
    inputs = [X * scale for scale in range(1, 5)]

    def predict(x):
        return model.predict(x, batch_size=8, verbose=0, callbacks=[Meet(barrier)])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(predict, inputs))
    assert_close(predictions, [oracle.predict(x, batch_size=8, verbose=0) for x in inputs])

    ends = []
    train(
        model,
        epochs=6,
        callbacks=[LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(batch))],
    )
    assert len(ends) < 18  # Steps still come to share calls.
    train(oracle, epochs=6)
    assert_close(state_of(model), state_of(oracle))


def test_a_callback_may_use_the_model_and_a_stock_one_in_every_way(tmp_path):
    model, oracle = pair()
    bystander = support.mlp()
    shards = next(
        iter(
            mirrored().experimental_distribute_dataset(tf.data.Dataset.from_tensors((X[:8], Y[:8])))
        )
    )

    def run(model, direct_step, *callbacks):
        seen = []

        def look(batch, logs):
            if batch == 1:
                seen.append(model.predict(X, batch_size=8, verbose=0))
                seen.append(model.evaluate(X, Y, batch_size=8, verbose=0))
                seen.append(bystander.predict(X, verbose=0))
                seen.append(model.train_on_batch(X[:8], Y[:8]))
                direct_step()

        callbacks = [LambdaCallback(on_train_batch_end=look), *callbacks]
        return train(model, callbacks=callbacks, validation_data=(X, Y)), seen, state_of(model)

    steps = []
    metadata = tmp_path / "training_metadata.json"
    note = LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(metadata.read_text()))
    backup = BackupAndRestore(tmp_path, save_freq=1)
    ours = run(model, lambda: mirrored().run(model.train_step, (shards,)), backup, note)
    stock_step = tf.function(oracle.train_step)
    assert_close(ours, run(oracle, lambda: stock_step((tf.constant(X[:8]), tf.constant(Y[:8])))))
    # The callback's own steps are no part of the epoch that a restart would resume.
    assert [text.split('"steps_done": ')[1][0] for text in steps] == list("123123")


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_a_fault_in_the_step_is_raised_at_once(error):
    class Faulty(keras.layers.Layer):
        calls = 0

        def call(self, x, training=False):
            if training:
                Faulty.calls += 1
                raise error("a fault of my own")
            return x

    with pytest.raises(error, match="a fault of my own"):
        train(pair(lambda: support.sequential(Faulty()))[0])
    assert Faulty.calls == 1
