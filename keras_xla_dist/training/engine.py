"""What a `DistributedXLAModel` knows beyond what Keras does."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.hooks import calling_frames, hooked
from keras_xla_dist.core.program import Notices
from keras_xla_dist.core.replicas import Replicas
from keras_xla_dist.core.setting import Meaning, Setting
from keras_xla_dist.core.team import Team
from keras_xla_dist.core.tf_private import tf_private
from keras_xla_dist.options import JitCompile, Options
from keras_xla_dist.training import batches, checks, seeds, supervision, workers
from keras_xla_dist.training.activity import ActivityLog
from keras_xla_dist.training.batches import Batch
from keras_xla_dist.training.epochs import take_over
from keras_xla_dist.training.feed import Feed
from keras_xla_dist.training.keras_private import keras_private
from keras_xla_dist.training.optimizers import optimizers_of
from keras_xla_dist.training.pace import Pace
from keras_xla_dist.training.progress import Progress
from keras_xla_dist.training.runner import Runner


class Engine:
    """A model's settings, traces and place in the job."""

    def __init__(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)
        self.mode: JitCompile = "auto"
        self.options = Options()
        self.pace: Pace | None = None  # Set for `steps_per_execution="auto"`.
        self.notices = Notices()
        self.activity_log = ActivityLog()
        self.measures_norms = False
        self.routes: dict[str, str] = {}  # As agreed between workers.
        self.runners: dict[Any, Runner] = {}
        self.direct_calls: dict[Any, Any] = {}
        self.unloaded_state: list[tuple[keras.Optimizer, dict[str, Any]]] = []

        # About the `fit`, `evaluate` or `predict` under way.
        self.activity: str | None = None
        self.is_validating = False
        self.arguments: dict[str, Any] = {}  # As the user named them.
        self.progress = Progress()
        self.must_compare_workers = False
        self.must_align_workers = False
        self.has_met_workers = False
        self.feed: Feed | None = None  # Of the last training step.
        self._epochs: Any = None
        self._last_logs: dict[str, Any] = {}

    @property
    def model(self) -> keras.Model:
        return self._model()

    @functools.cached_property
    def replicas(self) -> Replicas:
        strategy = self.model._distribute_strategy or tf_private.default_strategy()
        weights = [weight.value for weight in self.model.weights if weight.dtype != "int32"]
        return Replicas.of(strategy, getattr(weights[0], "device", "") if weights else "")

    @property
    def team(self) -> Team:
        return Team(self.replicas.worker_count, self.replicas.worker_index, self.options.timeout)

    @functools.cached_property
    def step_generator(self) -> keras.random.SeedGenerator:
        with tf.init_scope(), self.replicas.scope():
            return seeds.make_step_generator()

    @property
    def is_training(self) -> bool:
        return self.activity == "fit" and not self.is_validating

    @property
    def runs_eagerly(self) -> bool:
        return bool(self.model.run_eagerly) or tf.config.functions_run_eagerly()

    @property
    def has_stock_train_step(self) -> bool:
        """Whether only Keras and the mixin define `train_step`."""
        return sum("train_step" in vars(base) for base in type(self.model).__mro__) <= 2

    def effective_mode(self) -> JitCompile:
        return checks.mode_in_force(self.mode, self.notices)

    def setting(self, for_xla: bool) -> Setting:
        meaning = Meaning.SCALED_LOSS if self.options.loss_is_scaled else Meaning.ONE_DEVICE
        draw_seed = self.step_generator.next
        return Setting(self.replicas, self.options, meaning, draw_seed, for_xla, routes=self.routes)

    def forget_traces(self, kind: str | None = None) -> None:
        self.runners = {key: r for key, r in self.runners.items() if kind not in (None, r.kind)}
        self.direct_calls.clear()

    def runner(self, kind: str) -> Runner:
        key = kind, self.measures_norms and kind == "train"
        if key not in self.runners:
            self.runners[key] = Runner(self, kind)
        return self.runners[key]

    def step_function(self, kind: str) -> Callable[[Any], Any]:
        """Returns what Keras's loops call with their iterator, or with a list to predict on."""

        def function(source: Any) -> Any:
            if self.activity is None:
                with self.running("batch"):
                    return function(source)
            if self.must_align_workers:
                self.align_workers()
            if kind == "train":
                self.feed = source if isinstance(source, Feed) else None
            pace = self.pace if self.is_training else None
            count = pace.steps_per_call if pace else self.model.steps_per_execution
            group = list(itertools.islice(self._batches(source), count))
            if not group:
                raise StopIteration
            try:
                with pace.timing() if pace else contextlib.nullcontext():
                    result = self._run(kind, group)
            except tf.errors.OutOfRangeError as error:
                if not (self.is_training and self.progress.is_backed_up):
                    raise
                # Keras would take it for the end of the data, and back up a half-made step.
                raise RuntimeError(
                    f"A training step failed, so no backup is written: {error.message}\nIf the "
                    "step reads from an iterator of its own, `repeat()` that dataset."
                ) from error
            if kind == "train":
                self.progress.steps_done += len(group)
            return result

        return function

    def _run(self, kind: str, group: list[Batch]) -> Any:
        """Runs a step for each batch that has rows."""
        filled = [batch for batch in group if not _is_empty(batch)]
        if not filled and kind == "predict":  # Only a step knows the shapes of its results.
            return batches.take_rows(self.runner(kind).run([self._with_a_row(group[0])]), 0, 0)
        if not filled:
            return self._last_logs.get(kind, {})
        result = self.runner(kind).run(filled)
        if kind != "predict":
            self._last_logs[kind] = result
        return result

    def _with_a_row(self, batch: Batch) -> Batch:
        if not _is_empty(batch):
            return batch
        return batches.make_batch(batches.one_blank_row(batch.parts[0]), self.replicas)

    def _batches(self, source: Any) -> Iterator[Batch]:
        for item in source:
            yield item if isinstance(item, Batch) else next(Feed(self, iter([item])))

    @contextlib.contextmanager
    def running(self, activity: str, arguments: dict[str, Any] | None = None) -> Iterator[None]:
        """Surrounds `fit`, `evaluate`, `predict` or a single batch."""
        outer = self.activity, self.is_validating
        self.is_validating = self.activity == "fit" or self.is_validating
        if self.activity is None:
            checks.check_trainable_setup(self.model)
            self.activity, self.arguments = activity, arguments or {}
        try:
            with contextlib.ExitStack() as stack:
                if self.replicas.worker_count > 1 and outer[0] is None:
                    stack.enter_context(workers.meeting(self))
                if activity != "batch":
                    stack.enter_context(self._keras_loop_hooks(stack))
                yield
        finally:
            self.activity, self.is_validating = outer
            if self.activity is None:
                self._epochs = self.feed = None
                self.measures_norms, self.progress = False, Progress()
                self.arguments, self._last_logs = {}, {}
                self.activity_log.compile_listeners.clear()
                if activity != "batch":
                    self.notices.end_of_run()

    def build(self, epochs: Any) -> None:
        """Builds what Keras would have built before the first callback runs."""
        self._epochs = epochs
        if not self.replicas.has_strategy or self.runs_eagerly:
            return
        if not self.model.built:
            self.build_by_tracing("train" if self.is_training else "test")
        if self.is_training and self.has_stock_train_step:
            self.build_optimizer()

    def build_optimizer(self) -> None:
        optimizer = self.model.optimizer
        if optimizer is not None and not optimizer.built:
            with self.replicas.scope():
                optimizer.build(self.model.trainable_variables)

    def align_workers(self) -> None:
        self.must_align_workers = False
        workers.align_variables(self)

    def build_by_tracing(self, kind: str) -> None:
        """Makes every variable that the step makes on its first call."""
        batch = self._epochs.peek()
        if batch is not None:
            Runner(self, kind).program_for(self._with_a_row(batch))

    def restore_optimizers(self) -> None:
        """Gives optimizers that a trace has built the state that `load_weights` kept for them."""
        for optimizer, state in self.unloaded_state:
            if optimizer.built:
                with tf.init_scope():
                    optimizer.load_own_variables(state)
        self.unloaded_state = [pair for pair in self.unloaded_state if not pair[0].built]

    @contextlib.contextmanager
    def _keras_loop_hooks(self, cleanup: contextlib.ExitStack) -> Iterator[None]:
        def make_epochs(original: Any, epochs: Any, **arguments: Any) -> None:
            if next(calling_frames()).f_locals.get("self") is self.model:
                take_over(epochs, self, arguments, cleanup)
            else:
                original(epochs, **arguments)

        def make_callbacks(
            original: Any, holder: Any, callbacks: Any = None, *args: Any, **kwargs: Any
        ) -> None:
            if kwargs.get("model") is self.model:
                callbacks = supervision.arrange(self, keras.tree.flatten(callbacks or []), cleanup)
                kwargs["add_progbar"] = kwargs.get("add_progbar") and self.team.is_chief
            original(holder, callbacks, *args, **kwargs)

        def read_metric(original: Any, variable: Any) -> Any:
            return workers.read_metric(self, original, variable)

        with (
            hooked(keras_private.EpochIterator, "__init__", make_epochs),
            hooked(keras.callbacks.CallbackList, "__init__", make_callbacks),
            hooked(tf_private.SyncOnReadVariable, "_get_cross_replica", read_metric),
        ):
            yield

    def build_for_restoring(self) -> None:
        model = self.model
        if not model.built or not all(optimizer.built for optimizer in optimizers_of(model)):
            self.build_by_tracing("train")
        self.build_optimizer()


def _is_empty(batch: Batch) -> bool:
    """Whether a batch has no rows, as opposed to no batch axis."""
    return not any(batch.rows) and any(leaf.shape.rank for leaf in batches.leaves(batch.parts))
