"""Really runs out of memory, under the allocator that GPUs use, and must live through it.

`TF_CPU_ALLOCATOR_USE_BFC` and `TF_CPU_BFC_MEM_LIMIT_IN_MB` must be set, to a pool of 300 MB.
"""

import contextlib
import gc
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
import tests.conftest  # noqa: F401
from tests import support
from tests.support import assert_close, state_of

_POOL, _PIECE = 300 * 2**20, 5 * 2**20
FEW = support.regression_data(8)


def pair(replicas, *last):
    """The largest kernels are too large to be kept on the device through a first step."""

    def build():
        # They widen so slowly that no layer is tiled unasked.
        layers = [keras.layers.Dense(width, "tanh") for width in (16, 64, 300, 300, 300, 300)]
        return support.sequential(*layers, *(make() for make in last))

    def adam():
        return keras.optimizers.Adam(1e-4, epsilon=1e-2)

    return support.pair(build, adam, strategy=support.mirrored(replicas))


def repeated(times):
    return [np.tile(part, [times, 1]) for part in FEW]


@contextlib.contextmanager
def most_of_the_pool_taken():
    """Fills the pool and frees two pieces, since its gaps make the number that fit unknown."""
    gc.collect()
    held = []
    with pytest.raises(tf.errors.ResourceExhaustedError):
        for _ in range(_POOL // _PIECE):
            held.append(tf.raw_ops.Empty(shape=[_PIECE // 4], dtype=tf.float32))
    del held[-2:]
    yield
    del held


def at_the_first_step(folder, replicas):
    model, oracle = pair(replicas)
    with pytest.warns(kxd.MemoryPlanWarning, match="ran out of memory.*(micro-batches|recomputes)"):
        losses = [model.train_on_batch(*repeated(2**13 * replicas)) for _ in range(2)]
    np.testing.assert_allclose(losses, [oracle.train_on_batch(*FEW) for _ in range(2)], 1e-3)
    assert_close(model.get_weights(), oracle.get_weights())


def at_a_later_step(folder, replicas):
    """Only one replica updates its variables in the region that runs out."""
    many, path = repeated(2**11 * replicas), folder / "last.weights.h5"
    model, undisturbed = (pair(replicas, lambda: keras.layers.Dropout(0.5))[0] for _ in range(2))
    for _ in range(2):
        model.train_on_batch(*many)
    model.save_weights(path)
    for _ in range(2 // replicas):  # The allocator waits ten seconds before each failure.
        with most_of_the_pool_taken(), pytest.raises(tf.errors.ResourceExhaustedError) as caught:
            model.train_on_batch(*many)
        assert ("Load the weights again" in caught.value.message) == (replicas == 1)
        if replicas == 1:
            with pytest.raises(RuntimeError, match="Load the weights again"):
                model.train_on_batch(*many)
            model.set_weights(undisturbed.get_weights())  # That leaves out Adam's moments.
            with pytest.raises(RuntimeError, match="optimizer's state too"):
                model.train_on_batch(*many)
            model.load_weights(path)
    model.train_on_batch(*many)
    for _ in range(3):
        undisturbed.train_on_batch(*many)
    assert_close(state_of(model), state_of(undisturbed), 0)


if __name__ == "__main__":
    for count in map(int, sys.argv[3:]):
        globals()[sys.argv[2]](Path(sys.argv[1]), count)
