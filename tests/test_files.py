"""Saving and copying a model: the last good file outlives a failure."""

import copy
import os
import pickle
import threading
from unittest import mock

import keras
import pytest

import keras_xla_dist as kxd
from keras_xla_dist.model import engine_of
from tests import models, support
from tests.support import assert_close, mirrored, pair, state_of, train

pytestmark = pytest.mark.versions


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def full_disk():
    """Fails in the middle of a file, after the layers' weights."""
    error = OSError("No space left on device")
    return mock.patch.object(keras.optimizers.SGD, "save_own_variables", side_effect=error)


@pytest.mark.parametrize("prefix", ["", "file://"], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("method", "name", "settings"),
    [
        ("save", "model.keras", {}),
        ("save", "folder", {"zipped": False}),
        ("save_weights", "model.weights.h5", {}),
        # A shard for each layer: Keras 3.10 cannot load a layer that is split.
        ("save_weights", "model.weights.json", {"max_shard_size": 1.15e-7}),
    ],
)
def test_a_failed_save_leaves_the_last_good_files(tmp_path, method, name, settings, prefix):
    model, oracle = pair()
    model.set_weights([weight + 1 for weight in model.get_weights()])
    saved, save = model.get_weights(), getattr(model, method)
    save(f"{prefix}{tmp_path / name}", **settings)
    before = contents(tmp_path)
    model.set_weights([weight + 1 for weight in saved])
    with full_disk(), pytest.raises(OSError, match="No space"):
        save(f"{prefix}{tmp_path / name}", **settings)
    assert contents(tmp_path) == before
    assert not list(tmp_path.rglob(".partial*"))
    if method == "save":
        oracle = keras.saving.load_model(tmp_path / name)
    else:
        oracle.load_weights(tmp_path / name)
    assert_close(oracle.get_weights(), saved, 0)


def test_saving_to_a_folder_keeps_its_other_files(tmp_path):
    model, _ = pair()
    folder = tmp_path / "new" / "nested"
    model.save(folder, zipped=False)
    (folder / "notes.txt").write_text("mine")
    model.save(folder, zipped=False)
    assert (folder / "notes.txt").read_text() == "mine"
    assert_close(keras.saving.load_model(folder).get_weights(), model.get_weights(), 0)


def test_saving_keeps_links_pipes_and_permissions(tmp_path):
    model, _ = pair()
    real, link, pipe = (tmp_path / f"{name}.keras" for name in ("real", "link", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    model.save(link)
    assert link.is_symlink() and real.stat().st_size and real.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    threading.Thread(target=pipe.read_bytes, daemon=True).start()
    model.save(pipe)
    assert pipe.is_fifo()


def test_a_refused_save_names_the_users_path_and_writes_nothing(tmp_path):
    model, _ = pair()
    with pytest.raises(ValueError, match=f"filepath={tmp_path}/new/model.txt"):
        model.save(tmp_path / "new" / "model.txt")
    (tmp_path / "old.keras").write_bytes(b"old")
    with mock.patch("builtins.input", return_value="n"):
        model.save(tmp_path / "old.keras", overwrite=False)
    assert os.listdir(tmp_path) == ["old.keras"] and contents(tmp_path) == {"old.keras": b"old"}


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize("build", [support.mlp, models.Mixed], ids=["accelerated", "mixin"])
def test_a_copy_keeps_the_acceleration_and_the_options(build, duplicate):
    options = kxd.Options(sparse="dense", timeout=7)
    model, _ = pair(build, jit_compile=True, steps_per_execution="auto", distribute_options=options)
    model(support.regression_data()[0])
    with mirrored().scope():
        twin = duplicate(model)
    engine = engine_of(twin)
    assert type(twin) is type(model) and twin.distribute_strategy is mirrored()
    assert (engine.mode, engine.options, bool(engine.pace)) == (True, options, True)
    assert_close(twin.get_weights(), model.get_weights(), 0)


@pytest.mark.slow
def test_a_pickle_trains_on_as_its_original_does():
    model, _ = pair(optimizer=keras.optimizers.Adam)
    train(model)
    twin = pickled(model)
    assert_close(train(twin), train(model))
    assert_close(state_of(twin), state_of(model))


def test_clones_and_loaded_models_are_what_the_manual_says(tmp_path):
    for build, keeps_mixin in ((support.mlp, False), (models.Mixed, True)):
        model, _ = pair(build, jit_compile=False, distribute_options=kxd.Options(timeout=7))
        model(support.regression_data()[0])
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        for other in (loaded, keras.models.clone_model(model)):
            assert isinstance(other, kxd.DistributedXLAModel) == keeps_mixin
    assert (engine_of(loaded).mode, engine_of(loaded).options) == (False, kxd.Options())
