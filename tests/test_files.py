"""Saving and copying a model: the last good file outlives a failure."""

import copy
import itertools
import os
import pickle
import shutil
import threading
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_xla_dist as kxd
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.saving import files
from keras_xla_dist.integration.state import accumulation
from keras_xla_dist.model import engine_of
from tests import models, support
from tests.kills import before_each_operation, kill_everywhere, visible
from tests.support import assert_close, mirrored, pair, state_of, train

pytestmark = pytest.mark.versions


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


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


X = support.regression_data()[0]


def from_export(path):
    loaded = tf.saved_model.load(path)
    return loaded.serve(X)


def from_shards(path):
    model = support.mlp()
    model.load_weights(path)
    return model(X)


@pytest.mark.parametrize(
    ("method", "name", "settings", "load"),
    [
        ("save", "folder", {"zipped": False}, lambda path: keras.saving.load_model(path)(X)),
        ("save_weights", "model.weights.json", {"max_shard_size": 1.15e-7}, from_shards),
        ("export", "served", {}, from_export),
    ],
    ids=["folder", "shards", "SavedModel"],
)
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(
    tmp_path, capsys, method, name, settings, load
):
    model, home = pair()[0], tmp_path / "home"
    getattr(model, method)(home / name, **settings)
    old = model(X)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    left = kill_everywhere(home, lambda: getattr(model, method)(home / name, **settings))
    for folder, expected in zip(left, (old, model(X)), strict=True):
        assert_close(load(str(folder / name)), expected)
    assert files.PARTIAL not in capsys.readouterr().out


OLD = {"config.json": b"0", "weights": b"0", "assets/words": b"0", "gone": b"0"}
NEW = {"config.json": b"1", "weights": b"1", "assets/words": b"1", "more/added": b"1"}
NOTES = {"notes.txt": b"mine", "assets/notes.txt": b"mine"}


def fill(folder, written):
    for name, data in written.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def publish(folder, written):
    with files.appearing_whole(folder, obsolete=["gone"]) as stage:
        fill(stage, written)


@pytest.mark.parametrize(
    "error", [OSError, pytest.param(KeyboardInterrupt, marks=pytest.mark.slow)]
)
def test_a_failure_of_any_operation_leaves_all_old_or_all_new(tmp_path, error):
    outcomes = []
    for failing in itertools.count():
        folder, count = tmp_path / str(failing), itertools.count()
        fill(folder, OLD | NOTES)

        def fail(count=count, failing=failing):
            if next(count) == failing:
                raise error

        try:
            with mock.patch("os.fsync"), before_each_operation(fail):
                publish(folder, NEW)
        except error:
            outcomes.append([OLD | NOTES, NEW | NOTES].index(visible(folder)))
        else:
            assert visible(folder) == NEW | NOTES
            if next(count) <= failing:
                break
    assert set(outcomes) == {0, 1} and contents(folder) == NEW | NOTES


def test_a_save_after_a_kill_is_as_safe_and_needs_nothing_of_the_killed_one(tmp_path):
    fill(tmp_path / "home", OLD | NOTES)
    newest = dict.fromkeys(NEW, b"2")
    for folder in kill_everywhere(tmp_path / "home", lambda: publish(tmp_path / "home", NEW)):
        leftovers = list(folder.glob(".switch-*"))
        kill_everywhere(folder, lambda folder=folder: publish(folder, newest))
        shutil.rmtree(*leftovers)
        assert visible(folder) == newest | NOTES


def test_the_working_directory_and_linked_files_change_together_too(tmp_path, monkeypatch):
    home = tmp_path / "home"
    fill(home, OLD)
    (home / "weights").rename(tmp_path / "elsewhere")
    (home / "weights").symlink_to(tmp_path / "elsewhere")
    (home / "config.json").chmod(0o640)
    monkeypatch.chdir(home)
    kill_everywhere(home, lambda: publish(".", NEW))
    assert contents(Path()) == NEW and (tmp_path / "elsewhere").read_bytes() == b"1"
    assert (home / "config.json").stat().st_mode & 0o777 == 0o640


def test_a_new_folder_appears_at_once(tmp_path):
    def check():
        assert not (tmp_path / "1").exists() or visible(tmp_path / "1") == NEW

    with before_each_operation(check):
        publish(tmp_path / "1", NEW)
    assert contents(tmp_path / "1") == NEW


def test_writers_of_one_folder_take_turns(tmp_path):
    fill(tmp_path, OLD)
    newest = dict.fromkeys(NEW, b"2")
    other = threading.Thread(target=publish, args=(tmp_path, newest))

    def interrupt():
        if other.ident is None and (tmp_path / "config.json").is_symlink():
            other.start()
            other.join(0.3)

    with before_each_operation(interrupt):
        publish(tmp_path, NEW)
    other.join()
    assert contents(tmp_path) == newest


@pytest.mark.parametrize("prefix", ["", "file://"], ids=["no links", "remote"])
def test_where_files_cannot_change_together_a_mix_does_not_load(tmp_path, prefix):
    fill(tmp_path, OLD | NOTES)
    seen = []
    with (
        mock.patch("os.symlink", side_effect=OSError),
        mock.patch("os.link", side_effect=OSError),
        before_each_operation(lambda: seen.append(visible(tmp_path))),
    ):
        publish(f"{prefix}{tmp_path}", NEW)
        assert all(s in (OLD | NOTES, NEW | NOTES) or "config.json" not in s for s in seen)
        assert contents(tmp_path) == NEW | NOTES
        seen.clear()
        publish(f"{prefix}{tmp_path}", NEW | {"weights": b"2", "metadata.json": b"today"})
    assert all("config.json" in state for state in seen)  # Only one file mattered.


def test_shards_that_the_index_no_longer_names_are_deleted(tmp_path):
    model, _ = pair()
    fill(tmp_path, {"model_00010.weights.h5": b"mine"})
    for size in (1.15e-7, 1):
        model.save_weights(tmp_path / "model.weights.json", max_shard_size=size)
    kept = "model.weights.json", "model_00000.weights.h5", "model_00010.weights.h5"
    assert set(os.listdir(tmp_path)) == set(kept)


@pytest.mark.slow
def test_after_an_error_between_updates_a_worker_saves_the_last_update(tmp_path):
    model, oracle = pair(
        optimizer=lambda: keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=3),
        distribute_options=kxd.Options(collective="ring"),
    )
    x, y = support.regression_data()

    class Failing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 4:
                raise ZeroDivisionError

    # As across workers, where nothing is exchanged after an error.
    with mock.patch.object(accumulation, "settle"), pytest.raises(ZeroDivisionError):
        train(model, batch_size=4, callbacks=[Failing()])
    with mock.patch.object(Engine, "has_peers", True):
        model.save(tmp_path / "model.keras")
        twin = pickled(model)
    train(oracle, (x[:12], y[:12]), batch_size=4, epochs=1)
    for saved in (keras.saving.load_model(tmp_path / "model.keras"), twin):
        assert_close(state_of(saved), state_of(oracle))
    accumulation.settle(engine_of(model))
    train(oracle, (x[12:20], y[12:20]), batch_size=4, epochs=1)
    assert np.any(oracle.optimizer._accumulated_gradients[0])
    assert_close(state_of(model), state_of(oracle))


def test_a_model_from_outside_keras_hub_gains_none_of_its_methods():
    model, _ = pair()
    names = "from_preset", "save_to_preset", "save_lora_weights", "backbone_cls"
    assert not any(hasattr(owner, name) for owner in (model, models.Mixed) for name in names)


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
    assert (engine.mode, engine.options, bool(engine.auto_steps)) == (True, options, True)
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


@keras.saving.register_keras_serializable("tests")
class ScalesItsLoss(kxd.DistributedXLAModel, models.Lazy):
    """Overrides, without `super`, each method in which the options could have travelled."""

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return tf.nn.compute_average_loss(tf.reduce_mean(tf.square(y - y_pred), axis=1))

    def get_compile_config(self):
        return {"rate": 0.1}

    def compile_from_config(self, config):
        self.compile(keras.optimizers.SGD(config["rate"]))

    def save_own_variables(self, store):
        store["own"] = np.ones(2)

    def load_own_variables(self, store):
        assert len(store["own"]) == 2


@pytest.mark.parametrize(("count", "zipped"), [(2, True), (3, False)])
def test_a_loaded_model_keeps_the_options_that_change_its_steps(tmp_path, count, zipped):
    kept = {"loss_is_scaled": True, "clip": "before_sum", "batch_norm": "global"}
    options = kxd.Options(**kept, memory_limit=2**30, timeout=7, bucket_bytes=0)
    model, _ = pair(ScalesItsLoss, strategy=mirrored(count), distribute_options=options)
    oracle, (x, y) = pair(models.Lazy)[1], support.regression_data()
    with mirrored(count).scope():
        model(x)
        model.save(path := tmp_path / ("model.keras" if zipped else "model"), zipped=zipped)
        loaded, bare = (keras.saving.load_model(path, compile=flag) for flag in (True, False))
    assert engine_of(loaded).options == engine_of(bare).options == kxd.Options(**kept)
    for each in (loaded, oracle):
        each.train_on_batch(x, y)
    assert_close(loaded.get_weights(), oracle.get_weights())


def test_load_weights_leaves_the_options_to_the_script(tmp_path):
    saved, _ = pair(models.Mixed, distribute_options=kxd.Options(compression="float16"))
    model, _ = pair(models.Mixed)
    for each in (saved, model):
        each(support.regression_data()[0])
    saved.save(path := tmp_path / "model.keras")
    model.load_weights(path)
    assert engine_of(model).options == kxd.Options()
    assert engine_of(keras.saving.load_model(path)).options == kxd.Options(compression="float16")


def test_an_accelerated_model_says_that_its_file_loads_without_a_scaled_loss(tmp_path):
    model, _ = pair(distribute_options=kxd.Options(loss_is_scaled=True))
    with pytest.warns(UserWarning, match=r"loss_is_scaled=True.*kxd.accelerate"):
        model.save(path := tmp_path / "model.keras")
    loaded = keras.saving.load_model(path)
    assert type(loaded) is keras.Sequential and loaded.compiled
