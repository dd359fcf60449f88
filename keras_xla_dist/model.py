"""Defines the `DistributedXLAModel` mixin, and `accelerate`, which adds it to an existing model.

The mixin overrides Keras's methods for compiling, training and saving, and hands the work to the
model's `Engine` and to `integration/`. A model without an engine behaves as in stock Keras.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_xla_dist.core.private.hooks import hooked, without_autograph
from keras_xla_dist.core.record import recorder
from keras_xla_dist.integration import checks
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.fit import calls
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of, strategy_of
from keras_xla_dist.integration.saving import (
    adapters,
    exact_weights,
    hub,
    lora,
    presets,
    scratch,
    setups,
)
from keras_xla_dist.integration.saving import models as saving
from keras_xla_dist.integration.saving.exact_weights import Extras
from keras_xla_dist.integration.saving.loading import loading
from keras_xla_dist.integration.state import sharding
from keras_xla_dist.integration.steps.generation import Generation
from keras_xla_dist.integration.steps.train_step import call_train_step
from keras_xla_dist.options import JitCompile, Options, checked_jit_compile, checked_options

# Keras rewrites the bases of model classes, so the mixin must not derive from one.
_Base: Any = object

ModelT = TypeVar("ModelT", bound=keras.Model)
_ENGINE = "_xla_engine"


class DistributedXLAModel(_Base):
    """Trains a Keras model with XLA under `tf.distribute`, with the results of one device.

    List it before the model class:

    ```python
    class MyModel(kxd.DistributedXLAModel, keras.Model):
        ...

    with tf.distribute.MirroredStrategy().scope():
        model = MyModel()
        model.compile(optimizer="adam", loss="mse", jit_compile="auto")
    model.fit(x, y)
    ```

    It does nothing under `TPUStrategy`, or on a backend other than TensorFlow.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(DistributedXLAModel)]:
            if issubclass(base, keras.Model) and not issubclass(base, DistributedXLAModel):
                raise TypeError(
                    "`DistributedXLAModel` must come before the model class. Use "
                    f"`class {cls.__name__}(kxd.DistributedXLAModel, {base.__name__})`."
                )

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls, *args, **kwargs)
        exact_weights.cover(model, _save_extras, _load_extras)
        return model

    def compile(self, *args: Any, distribute_options: Options | None = None, **kwargs: Any) -> Any:
        """Configures the model for training. Takes the arguments of the class's own `compile`.

        Args:
            jit_compile: `"auto"` compiles all that XLA can run, and warns about arithmetic that
                it cannot. `True` raises `NotCompilableError` for such arithmetic. `False` trains
                without XLA.
            steps_per_execution: As in Keras, or `"auto"` to choose by measuring.
            distribute_options: An `Options`. If omitted, the model keeps those that it has.
        """
        checked_options(distribute_options)
        if _is_for_tensorflow(self) and checks.version_problem():
            checks.report_version_problem(kwargs.get("jit_compile", "auto"), self)
        else:
            hub.cover_backbones(DistributedXLAModel, self)
        has_auto_steps = kwargs.get("steps_per_execution") == "auto"
        if has_auto_steps:
            kwargs["steps_per_execution"] = 1
        engine = engine_of(self)
        if engine is None:
            return super().compile(*args, **kwargs)

        mode = checked_jit_compile(kwargs.pop("jit_compile")) if "jit_compile" in kwargs else None
        given = keras.tree.flatten([args, kwargs])
        checks.check_scope(self, [value for value in given if isinstance(value, keras.Optimizer)])
        sharding.check_strategy(self, distribute_options)
        if mode is True and kwargs.get("run_eagerly"):
            kwargs["jit_compile"], mode = True, None  # Keras warns, and turns it off.
        strategy = strategy_of(self)
        with strategy.scope() if strategy else contextlib.nullcontext():
            result = super().compile(*args, **kwargs)
        if mode is not None and not self.run_eagerly:
            self.jit_compile = keras_private.compile_config.of(self).config["jit_compile"] = mode
        engine.configure(engine.mode, distribute_options)
        engine.start_afresh(has_auto_steps)
        sharding.arrange(engine)
        return result

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras skips any class that overrides `compile`, and so would skip every mixin model.
        owners = [c for c in type(self).__mro__ if "compile_from_config" in vars(c)]
        later = owners[owners.index(DistributedXLAModel) + 1 :]
        if len(later) > 1 or not _compile_accepts(self, config):
            super().compile_from_config(config)
            return
        presets.compile_as_saved(self, keras.saving.deserialize_keras_object(config))
        setups.build_optimizer(self)

    @property
    def jit_compile(self) -> Any:
        """Returns whether Keras may hand a whole function to XLA in one piece."""
        engine = engine_of(self)
        if engine is None:
            return super().jit_compile
        if engine.mode == "auto":
            return keras_private.resolve_auto_jit.of(super())()
        return engine.mode and not strategy_of(self) and keras_private.model_supports_jit(self)

    @jit_compile.setter
    def jit_compile(self, value: Any) -> None:
        engine = engine_of(self)
        if engine is None:
            keras.Model.jit_compile.fset(self, value)
        else:
            engine.configure(checked_jit_compile(value))
            if getattr(self, "generate_function", None) is not None:
                self.generate_function: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        # TensorFlow skips assigning a value that the getter already returns, but the getter of
        # `jit_compile` does not return the stored mode.
        if name == "jit_compile":
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @keras_private.resolve_auto_jit.overriding
    def _auto_jit_compile(self) -> Any:
        return "auto" if engine_of(self) else keras_private.resolve_auto_jit.of(super())()

    @without_autograph
    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one training step. Called through `strategy.run`, it is compiled as in `fit`."""
        engine = _engine_for_steps(self)
        step = super().train_step
        is_wrapped = recorder.current() is not None
        if is_wrapped or engine is None or engine.runs_eagerly or len(args) + len(kwargs) != 1:
            return step(*args, **kwargs)
        return call_train_step(engine, step, *args, *kwargs.values())

    def make_train_function(self, force: bool = False) -> Any:
        if checks.is_supported() and (force or getattr(self, "train_function", None) is None):
            adapters.note_training(self)
        return self._make_step_function("train", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> Any:
        return self._make_step_function("test", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> Any:
        return self._make_step_function("predict", super().make_predict_function, force)

    def _make_step_function(self, kind: str, stock: Callable[[bool], Any], force: bool) -> Any:
        engine, attribute = _engine_for_steps(self), f"{kind}_function"
        if engine is None:
            return stock(force)
        if force or getattr(self, attribute) is None:
            engine.forget_traces(kind)
            setattr(self, attribute, functools.partial(calls.run_steps, engine, kind))
        return getattr(self, attribute)

    @keras_private.build_before_loop.overriding
    def _build_before_loop(self, iterator: Any = None, data_batch: Any = None) -> None:
        engine = engine_of(self)
        if engine is None:
            keras_private.build_before_loop.of(super())(iterator, data_batch)
        elif iterator is not None and (call := calls.current(engine)):
            call.build(iterator)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_loops(_engine_for_steps(self)):
            return super().fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_loops(_engine_for_steps(self)):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_loops(_engine_for_steps(self)):
            return super().predict(*args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_batch(_engine_for_steps(self)):
            return super().train_on_batch(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_batch(_engine_for_steps(self)):
            return super().test_on_batch(*args, **kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with calls.around_batch(_engine_for_steps(self)):
            return super().predict_on_batch(*args, **kwargs)

    def make_generate_function(self) -> Any:
        """Compiles the `generate` of a keras-nlp task, which Keras cannot under a strategy."""
        engine, is_new = engine_of(self), getattr(self, "generate_function", None) is None
        function = super().make_generate_function()
        if engine and is_new and hasattr(function, "python_function"):
            function = self.generate_function = Generation(engine, function.python_function)
        return function

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
        stock = super().save
        _warn_of_a_lost_option(self)
        return saving.write(
            engine_of(self), lambda *first: stock(*first, *args, **kwargs), filepath, overwrite
        )

    def save_weights(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
        stock = super().save_weights
        return saving.write(
            engine_of(self), lambda *first: stock(*first, *args, **kwargs), filepath, overwrite
        )

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        with loading(engine_of(self)):
            return super().load_weights(*args, **kwargs)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super().export
        return saving.export(engine_of(self), lambda path: stock(path, *args, **kwargs), filepath)

    backbone_cls = presets.BackboneClass()

    @hub.IfInherited
    @classmethod
    def from_preset(cls, preset: str, *args: Any, **kwargs: Any) -> Any:
        """Loads a preset as the keras-hub class would, and returns an instance of this class."""
        stock = super().from_preset
        return presets.load(cls, lambda: stock(preset, *args, **kwargs), preset)

    @hub.IfInherited
    def save_to_preset(self, preset_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """Saves a preset that loads through this class, and through the keras-hub class."""
        stock = super().save_to_preset
        with saving.read_alone(engine_of(self)):
            return presets.save(DistributedXLAModel, self, stock, preset_dir, *args, **kwargs)

    @hub.IfInherited
    def save_task_weights(self, filepath: Any) -> Any:
        with saving.read_alone(engine_of(self)):
            return saving.whole(super().save_task_weights, filepath)

    @hub.IfInherited
    def load_task_weights(self, filepath: Any) -> Any:
        with saving.handling_files(engine_of(self)):
            return super().load_task_weights(filepath)

    @hub.IfInherited
    def save_lora_weights(self, filepath: Any) -> None:
        adapters.save(self, super().save_lora_weights, filepath)

    @hub.IfInherited
    def load_lora_weights(self, filepath: Any) -> None:
        adapters.load(self, super().load_lora_weights, filepath)

    @hub.IfInherited
    def export_to_transformers(self, path: Any) -> Any:
        return saving.whole(super().export_to_transformers, path)

    def __reduce__(self) -> Any:
        engine = engine_of(self)
        with saving.handling_files(engine), saving.read_alone(engine):
            load, arguments, *rest = super().__reduce__()
        if getattr(load, "__self__", None) is type(self):
            # Pickle cannot find the class that `accelerate` made by its name.
            load = getattr(self.__class__, load.__name__)
        settings = (
            (engine.mode, engine.given_options, engine.auto_steps is not None) if engine else ()
        )
        return _unpickle, (load, arguments, *settings), *rest


_LOOPS = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"
for _name in (*_LOOPS, "save", "save_weights", "load_weights", "export"):
    # So that `help` and editors show Keras's arguments.
    functools.update_wrapper(
        vars(DistributedXLAModel)[_name], getattr(keras.Model, _name), ["__doc__"], []
    )


def accelerate(
    model: ModelT, jit_compile: JitCompile = "auto", distribute_options: Options | None = None
) -> ModelT:
    """Gives an existing model the behaviour of `DistributedXLAModel`, and returns it.

    The model still saves as its own class, and loads where this package is not installed.

    Args:
        model: A Keras model, compiled or not.
        jit_compile: As in `DistributedXLAModel.compile`. It holds until the next `compile`.
        distribute_options: An `Options`. If omitted, the model keeps those that it has.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`accelerate` takes a `keras.Model` instance. For a class, use "
            f"`class MyModel(kxd.DistributedXLAModel, keras.Model)`. Received: model={model!r}"
        )
    mode = checked_jit_compile(jit_compile)
    checked_options(distribute_options)
    if _is_our_job(model):
        checks.check_scope(model, optimizers_of(model))
        sharding.check_strategy(model, distribute_options)
    elif _is_for_tensorflow(model):
        checks.report_version_problem(mode, model)
    if not isinstance(model, DistributedXLAModel):
        object.__setattr__(
            model, "__class__", saving.saved_as_stock(DistributedXLAModel, model.__class__)
        )
        exact_weights.cover(model, _save_extras, _load_extras)
    if _is_our_job(model) or not _is_for_tensorflow(model):
        hub.cover_backbones(DistributedXLAModel, model)
    if engine := engine_of(model):
        lora.warn_if_merged(model)
        model.jit_compile = mode
        engine.configure(mode, distribute_options)
        sharding.arrange(engine)
        model.train_function = model.test_function = model.predict_function = None
    return model


def _unpickle(
    load: Callable[..., keras.Model],
    arguments: tuple[Any, ...],
    mode: JitCompile = "auto",
    options: Options | None = None,
    has_auto_steps: bool = False,
) -> keras.Model:
    """Rebuilds a pickled model. Existing pickles depend on this function's name and arguments."""
    stock = getattr(load, "__self__", None)

    # The model must have the mixin in time to get back its optimizer and its LoRA factors.
    def compile_from_config(original: Any, model: keras.Model, config: dict[str, Any]) -> None:
        if type(model) is stock:
            accelerate(model).compile_from_config(config)
        else:
            original(model, config)

    def load_own_variables(original: Any, model: keras.Model, store: Any) -> None:
        if type(model) is stock and keras_private.entry_path.of(store, None) == "":
            accelerate(model).load_own_variables(store)
        else:
            original(model, store)

    with contextlib.ExitStack() as stack:
        if checks.is_supported():
            stack.enter_context(scratch.watching_keras())
        if isinstance(stock, type) and not issubclass(stock, DistributedXLAModel):
            owner = next(c for c in keras.Model.__mro__ if "compile_from_config" in vars(c))
            stack.enter_context(hooked(owner, "compile_from_config", compile_from_config))
            stack.enter_context(hooked(stock, "load_own_variables", load_own_variables))
        model = load(*arguments)
    model = accelerate(model, mode, options)
    if (engine := engine_of(model)) and has_auto_steps:
        engine.start_afresh(has_auto_steps)
    return model


def _save_extras(model: keras.Model, extras: Extras) -> None:
    if engine := engine_of(model):
        setups.save(engine, extras)
    hub.cover_backbones(DistributedXLAModel, model)
    adapters.save_with_weights(model, extras)


def _load_extras(model: keras.Model, extras: Extras, stock: Callable[[], None]) -> None:
    def load_and_set_up() -> None:
        stock()
        setups.load(model, engine_of(model), extras)

    hub.cover_backbones(DistributedXLAModel, model)
    adapters.load_with_weights(model, extras, load_and_set_up)


def _warn_of_a_lost_option(model: keras.Model) -> None:
    """Warns that `loss_is_scaled` is not kept in an accelerated model's file.

    Stock Keras loads such a file, so this package never sees its options.
    """
    engine = engine_of(model)
    if engine and engine.options.loss_is_scaled and type(model) is not model.__class__:
        warnings.warn(
            f"This file loads as a plain `{model.__class__.__name__}`, without "
            "`Options(loss_is_scaled=True)`. Pass that option to `kxd.accelerate` after "
            "`load_model`, or the gradients will be too small. A class with "
            "`kxd.DistributedXLAModel` keeps the option.",
            stacklevel=3,
        )


def _engine_for_steps(model: keras.Model) -> Engine | None:
    """Returns a model's engine, or None where stock Keras can be trusted with its steps."""
    engine = engine_of(model)
    if engine is None and _is_for_tensorflow(model):
        checks.refuse_stock_replicas(model)
    return engine


def engine_of(model: keras.Model) -> Engine | None:
    """Returns a model's engine, made on first use, or None if stock Keras runs the model."""
    if not isinstance(model, DistributedXLAModel) or not _is_our_job(model):
        return None
    # Not through `setattr`, which would have Keras and TensorFlow track and save it.
    attributes: Any = vars(model)
    return attributes.get(_ENGINE) or attributes.setdefault(_ENGINE, Engine(model))


def _is_for_tensorflow(model: keras.Model) -> bool:
    tpus = tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy
    is_tpu = isinstance(strategy_of(model), tpus)
    return keras.backend.backend() == "tensorflow" and not is_tpu


def _is_our_job(model: keras.Model) -> bool:
    return _is_for_tensorflow(model) and checks.version_problem() is None


def _compile_accepts(model: keras.Model, config: dict[str, Any]) -> bool:
    """Returns whether every `compile` in the model's classes accepts the arguments in `config`."""
    for base in type(model).__mro__:
        if "compile" in vars(base):
            try:
                inspect.signature(vars(base)["compile"]).bind(model, **config)
            except TypeError:
                return False
    return True
