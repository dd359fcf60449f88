"""Defines `function`, which compiles the step of a custom training loop.

The step goes through the same machinery as in `fit`: it is recorded, cut at its collectives, and
compiled with XLA in between.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.comm import link
from keras_xla_dist.core.config import StepConfig, WrittenFor
from keras_xla_dist.core.graph.structures import flat_tensors
from keras_xla_dist.core.partition.recording import Recording
from keras_xla_dist.core.private.hooks import without_autograph
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.record import recorder
from keras_xla_dist.core.record.record import record_until_built
from keras_xla_dist.core.record.recorder import Recorder, eagerly
from keras_xla_dist.core.record.tf_hooks import with_autograph
from keras_xla_dist.core.replicas import Replicas, distributed_variable
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.run.replica_call import ReplicaCall, Rows
from keras_xla_dist.core.variables.sharded import ShardedVariable
from keras_xla_dist.integration import checks, seeds
from keras_xla_dist.integration.parts import strategy_of
from keras_xla_dist.integration.steps.keras_hooks import keras_hooks
from keras_xla_dist.integration.steps.log import Variant
from keras_xla_dist.integration.workers.alignment import FirstComparison
from keras_xla_dist.options import JitCompile, Options, checked_jit_compile, checked_options
from keras_xla_dist.report import Report, report_on

# Assumed when a replica's rows are unknown. It only affects how sparse gradients are sent.
_GUESSED_ROWS = 32


class Function:
    """Wraps a step and compiles it around its collectives. The decorator `function` makes one."""

    def __init__(self, step: Callable[..., Any], jit_compile: JitCompile, options: Options) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step = step
        self._name = getattr(step, "__qualname__", "step")
        self._jit_compile = jit_compile
        self._options = options
        self._notices = Notices()
        # Not `_call`: a `tf.function` around this copies its attributes over its own methods.
        self._dispatch = ReplicaCall(
            self._record_to_run,
            self._notices,
            options.max_shapes,
            before_first_run=FirstComparison().check,
        )
        self._generators: dict[tf.distribute.Strategy, keras.random.SeedGenerator] = {}
        self._last_strategy: tf.distribute.Strategy | None = None
        without_autograph(self)

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        if instance is None:
            return self
        # Kept on the instance, so that its traces go when it does.
        key = f"_kxd_function_{id(self)}"
        if key not in vars(instance):
            method = types.MethodType(self._step, instance)
            vars(instance)[key] = Function(method, self._jit_compile, self._options)
        return vars(instance)[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recorder.current() is not None:
            return with_autograph(self._step)(*args, **kwargs)
        if checks.version_problem():
            checks.report_version_problem(self._jit_compile)
            return with_autograph(self._step)(*args, **kwargs)
        if tf.config.functions_run_eagerly():
            return self._step(*args, **kwargs)
        self._last_strategy = tf.distribute.get_strategy()
        return self._dispatch(
            (args, kwargs), checks.mode_in_force(self._jit_compile, self._notices)
        )

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """Traces and plans the step for these arguments, without running it.

        Pass what you pass to `strategy.run`. The strategy is that of the current scope, or else
        the one under which the step last ran.
        """
        if checks.version_problem():
            checks.report_version_problem(True)
        strategy = tf.distribute.get_strategy()
        if not tf.distribute.has_strategy():
            strategy = self._last_strategy or _strategy_of(self._step, args, kwargs) or strategy
        notices = Notices()  # Neither these nor the traces are shared with the real calls.
        mode = checks.mode_in_force(self._jit_compile, notices)
        call = ReplicaCall(self._record, notices, self._options.max_shapes)
        program = call.program(strategy, (args, kwargs), mode)
        program.rehearse()
        return report_on(program, self._name)

    def _record_to_run(self, *args: Any) -> tuple[Recording, StepConfig]:
        recording, config = self._record(*args)
        if recording.routes:  # It sums gradients, so the other workers are here too.
            link.measure(config.replicas, config.options)
        return recording, config

    def _record(
        self, replicas: Replicas, specs: Any, _: Rows, for_xla: bool
    ) -> tuple[Recording, StepConfig]:
        def run(trace: Recorder, arguments: Any) -> Any:
            with keras_hooks(trace, Variant()):
                return with_autograph(self._step)(*arguments[0], **arguments[1])

        def draw_seed() -> tf.Tensor:
            if replicas.strategy not in self._generators:
                with eagerly(replicas):
                    self._generators[replicas.strategy] = seeds.make_step_generator(self._name)
            return self._generators[replicas.strategy].next()

        rows = next((spec.shape[0] for spec in flat_tensors(specs) if spec.shape.rank), None)
        typical_rows = (rows or _GUESSED_ROWS) * replicas.count
        config = StepConfig(
            replicas, self._options, WrittenFor.REPLICA, draw_seed, for_xla, typical_rows
        )
        recording = record_until_built(run, specs, config)
        return recording, _with_sharding(recording, config)


def function(
    step: Callable[..., Any] | None = None,
    jit_compile: JitCompile = "auto",
    distribute_options: Options | None = None,
) -> Any:
    """Compiles the function given to `strategy.run` with XLA, except for its communication.

    As always under `tf.distribute`, the step scales its own loss, and the optimizer sums the
    replicas' gradients.

    ```python
    @kxd.function
    def step(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.mean_squared_error(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=64)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for x, y in strategy.experimental_distribute_dataset(dataset):
        strategy.run(step, args=(x, y))
    ```

    Args:
        step: A function or method. Omit it to get a decorator with the other arguments.
        jit_compile: As in `DistributedXLAModel.compile`.
        distribute_options: An `Options`.
    """
    mode, options = checked_jit_compile(jit_compile), checked_options(distribute_options)
    if options.shard == "optimizer":
        raise ValueError(
            "`kxd.function` cannot shard only the optimizer, because the optimizer's state exists "
            "before the step is traced. Make the model and the optimizer in "
            "`with kxd.sharded(strategy):`."
        )
    if step is None:
        return lambda step: function(step, mode, options)
    if not callable(step):
        raise TypeError(
            "`function` takes the step to compile. Use `@kxd.function` or "
            f"`@kxd.function(jit_compile=...)`. Received: step={step!r}"
        )
    return Function(step, mode, options)


def _with_sharding(recording: Recording, config: StepConfig) -> StepConfig:
    """Returns `config` with `shard="weights"` if the step uses a sharded variable."""
    options = config.options
    used = (distributed_variable(outer) for outer, _ in recording.graph.captures)
    if any(isinstance(variable, ShardedVariable) for variable in used):
        return dataclasses.replace(config, options=dataclasses.replace(options, shard="weights"))
    if options.shard and config.replicas.count > 1:
        raise ValueError(
            "The step has no sharded variable, and `kxd.function` cannot shard variables that "
            "already exist. Make the model and the optimizer in "
            "`with kxd.sharded(strategy):`."
        )
    return config


def _strategy_of(step: Any, args: Any, kwargs: Any) -> tf.distribute.Strategy | None:
    """Finds the strategy of a model or variable that a step names."""
    names = inspect.getclosurevars(step) if inspect.isroutine(step) else None
    values = [*names.nonlocals.values(), *names.globals.values()] if names else []
    owner = getattr(step, "__self__", None)
    for value in [
        *values,
        owner,
        *getattr(owner, "__dict__", {}).values(),
        *args,
        *kwargs.values(),
    ]:
        if isinstance(value, tf.distribute.Strategy):
            return value
        if isinstance(value, keras.Model) and (strategy := strategy_of(value)):
            return strategy
        if isinstance(value, tf.Variable) and (strategy := tf_private.variable_strategy.of(value)):
            return strategy
    return None
