"""Holds what a `DistributedXLAModel` keeps from one call of `fit` or `predict` to the next."""

import copy
import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_xla_dist.core import devices
from keras_xla_dist.core.comm.team import Team
from keras_xla_dist.core.config import StepConfig, WrittenFor
from keras_xla_dist.core.diagnostics.progress import phase
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.core.variables import creation
from keras_xla_dist.integration import checks, seeds
from keras_xla_dist.integration.auto_steps import AutoSteps
from keras_xla_dist.integration.changes import Changes, let_optimizers_build_alone
from keras_xla_dist.integration.parts import optimizers_of, resident_bytes, strategy_of
from keras_xla_dist.options import JitCompile, Options

T = TypeVar("T")


made_sharded: weakref.WeakSet[keras.Model] = weakref.WeakSet()


class Sharding(enum.IntEnum):
    """Says which variables are sharded. Each level includes the earlier ones."""

    NONE = 0
    OPTIMIZER = 1
    ACCUMULATORS = 2  # Sharding these costs an exchange in each step.
    WEIGHTS = 3


@dataclasses.dataclass
class Tally:
    """Counts what a model's steps have done so far."""

    compilations: int = 0
    steps: int = 0  # This field and the following ones count only training.
    rows: int = 0
    tokens: int = 0  # Without the padding, in the steps that skipped it.
    program: Program | None = None  # Of the last step, unless that ran eagerly.


class Engine:
    """Holds a model's settings, traces and place in the job. Only its own methods assign them."""

    def __init__(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)
        self.mode: JitCompile = "auto"
        self.given_options = Options()
        self.options = Options()  # With the sharding that is in force.
        self._needed = Sharding.NONE  # For lack of memory.
        self._has_others_shards = False  # Whether it has weights that it did not shard itself.
        self.kept_whole: set[int] = set()  # The ids of the variables that a step needs whole.
        self.sharded_here: set[int] = set()  # The ids of the weights that it may unshard.
        self.why_not_sharded = ""  # Set when a step does not allow the planner to shard.
        self.is_sharded_on_trial = False  # While the optimizer was built, and no step has run.
        self.auto_steps: AutoSteps | None = None  # Set for `steps_per_execution="auto"`.
        self.notices = Notices()
        self.tally = Tally()
        self.routes: dict[str, str] = {}  # As agreed between workers.
        self.fixed_memory: int | None = None  # Takes the place of what the devices have left.
        self._traces: dict[tuple[str, Hashable], Any] = {}
        self._replacements = creation.replacements()
        # Each optimizer with its loaded state, and the variables that have taken theirs already.
        self._unloaded: list[tuple[keras.Optimizer, dict[str, Any], list[keras.Variable]]] = []
        self.changes = Changes()
        self.has_met_workers = False
        self._apply_options()

    @property
    def model(self) -> keras.Model:
        return self._model()

    @functools.cached_property
    def replicas(self) -> Replicas:
        strategy = strategy_of(self.model) or tf_private.default_strategy()
        weights = [weight.value for weight in self.model.weights if weight.dtype != "int32"]
        return Replicas.of(strategy, getattr(weights[0], "device", "") if weights else "")

    @property
    def team(self) -> Team:
        return Team(self.replicas.worker_count, self.replicas.worker_index, self.options.timeout)

    @property
    def has_peers(self) -> bool:
        return self.replicas.worker_count > 1

    @functools.cached_property
    def step_generator(self) -> keras.random.SeedGenerator:
        with tf.init_scope(), self.replicas.scope():
            return seeds.make_step_generator()

    @property
    def runs_eagerly(self) -> bool:
        return bool(self.model.run_eagerly) or tf.config.functions_run_eagerly()

    @property
    def has_stock_train_step(self) -> bool:
        """Returns whether only Keras and the mixin define `train_step`."""
        return sum("train_step" in vars(base) for base in type(self.model).__mro__) <= 2

    def configure(self, mode: JitCompile, options: Options | None = None) -> None:
        self.mode = mode
        if options:
            self.given_options, self._needed = options, Sharding.NONE
        let_optimizers_build_alone(self.model)
        self._apply_options()

    @property
    def sharding(self) -> Sharding:
        return max(self._asked, self._needed)

    @property
    def _asked(self) -> Sharding:
        if self._has_others_shards or self.model in made_sharded:
            return Sharding.WEIGHTS
        return Sharding[(self.given_options.shard or "none").upper()]

    @property
    def shards_unasked(self) -> bool:
        return self._needed > self._asked

    def shard(self, needed: Sharding) -> None:
        self._needed = needed
        self._apply_options()

    def note_sharded_weights(self) -> None:
        self._has_others_shards = True
        self._apply_options()

    def at(self, level: Sharding) -> "Engine":
        """Returns a copy that has traces of its own, for variables that are sharded further."""
        twin = copy.copy(self)
        twin.fixed_memory = self.device_memory  # It counts variables as they are not yet held.
        twin.shard(level)
        return twin

    @property
    def may_shard(self) -> bool:
        return not self.why_not_sharded

    def give_up_sharding(self, reason: str, undoes: bool) -> None:
        self.why_not_sharded = reason
        if undoes:
            self.shard(Sharding.NONE)

    def _apply_options(self) -> None:
        spellings: Any = None, "optimizer", "optimizer", "weights"
        self.options = dataclasses.replace(self.given_options, shard=spellings[self.sharding])
        self.forget_traces()

    @property
    def memory_limit(self) -> int | None:
        return self.options.memory_limit or self.device_memory

    @property
    def device_memory(self) -> int | None:
        """Returns the GPU memory that the rest of the process leaves to this model."""
        if self.fixed_memory or not self.replicas.have_own_memory:
            return self.fixed_memory
        return devices.memory_of(self.replicas.devices, resident_bytes(self.model))

    def agree_on_memory(self) -> None:
        """Has all workers plan for the GPU with the least room."""
        if self.replicas.have_own_memory:
            self.fixed_memory = None
            self.fixed_memory = min(self.team.gather_json(self.device_memory, "memory"))

    def start_afresh(self, has_auto_steps: bool) -> None:
        """Resets the engine after `compile`."""
        self.why_not_sharded, self.is_sharded_on_trial = "", False
        self.shard(Sharding.NONE)
        self.auto_steps = AutoSteps() if has_auto_steps and not self.has_peers else None
        self.has_met_workers = False
        self.forget_optimizer_states()

    def note_meeting(self) -> None:
        self.has_met_workers = True

    def effective_mode(self) -> JitCompile:
        return checks.mode_in_force(self.mode, self.notices)

    def config(self, for_xla: bool, **more: Any) -> StepConfig:
        written_for = (
            WrittenFor.SCALED_LOSS if self.options.loss_is_scaled else WrittenFor.ONE_DEVICE
        )
        draw, routes = self.step_generator.next, self.routes
        return StepConfig(
            self.replicas, self.options, written_for, draw, for_xla, routes=routes, **more
        )

    @property
    def has_stale_traces(self) -> bool:
        """Returns whether a weight has been replaced, perhaps by a model that shares it."""
        return self._replacements != creation.replacements()

    def traces(self, kind: str, variant: Hashable, make: Callable[[], T]) -> T:
        """Returns what holds the traces of one kind of step, made on first use."""
        if self.has_stale_traces:
            self._traces, self._replacements = {}, creation.replacements()
        known = self._traces.get((kind, variant))
        return known or self._traces.setdefault((kind, variant), make())

    def forget_traces(self, kind: str | None = None) -> None:
        # A new dict, since a copy of the engine shares the old one.
        self._traces = {k: v for k, v in self._traces.copy().items() if kind not in (None, k[0])}

    def build_optimizer(self) -> None:
        optimizer = self.model.optimizer
        if optimizer is not None and not optimizer.built:
            with phase("building the optimizer"), self.replicas.scope():
                optimizer.build(self.model.trainable_variables)
            for kind in (
                ("test", "predict") if self.memory_limit else ()
            ):  # They assumed more memory.
                self.forget_traces(kind)

    def keep_optimizer_state(self, optimizer: keras.Optimizer, state: dict[str, Any]) -> None:
        """Holds loaded state until a trace has built its optimizer."""
        # The step count and the learning rate exist already, and may be read or set meanwhile. A
        # wrapper's come with those of the optimizer inside it.
        early = []
        for index, variable in enumerate([] if optimizers_of(optimizer) else optimizer.variables):
            if variable.shape == state[str(index)].shape:
                variable.assign(state[str(index)])
                early.append(variable)
        self._unloaded.append((optimizer, state, early))
        self.forget_traces("train")

    @property
    def holds_optimizer_state(self) -> bool:
        return bool(self._unloaded)

    def restore_optimizers(self) -> None:
        ready = [entry for entry in self._unloaded if entry[0].built]
        with tf.init_scope():
            newer = [(variable, variable.numpy()) for *_, early in ready for variable in early]
            for optimizer, state, _ in ready:
                optimizer.load_own_variables(state)
            for variable, value in newer:
                variable.assign(value)
        self._unloaded = [entry for entry in self._unloaded if not entry[0].built]

    def forget_optimizer_states(self) -> None:
        self._unloaded = []
