"""Holds the state of one call of `fit`, `evaluate`, `predict` or an `*_on_batch` method.

Keras runs the loop. A call gives it the data and the callbacks, and runs the steps.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_xla_dist.core.partition.values import CannotShard
from keras_xla_dist.core.private.hooks import hooked
from keras_xla_dist.core.run.fitting import NeedsSaving
from keras_xla_dist.core.run.notices import Notices
from keras_xla_dist.errors import MemoryLimitError, WorkerError
from keras_xla_dist.integration import checks
from keras_xla_dist.integration.data import batches, declared
from keras_xla_dist.integration.data.batches import Batch
from keras_xla_dist.integration.data.epochs import take_over
from keras_xla_dist.integration.data.feed import Feed
from keras_xla_dist.integration.data.progress import Progress
from keras_xla_dist.integration.engine import Engine
from keras_xla_dist.integration.fit import supervision, tasks
from keras_xla_dist.integration.fit.progress_bar import with_readable_bar
from keras_xla_dist.integration.fit.worker_sync import WorkerSync
from keras_xla_dist.integration.keras_private import keras_private
from keras_xla_dist.integration.parts import optimizers_of, trainer_class
from keras_xla_dist.integration.state import accumulation, memory, metrics, room, sharding
from keras_xla_dist.integration.steps import rehearsals
from keras_xla_dist.integration.steps.log import StepLog, Variant
from keras_xla_dist.integration.steps.runner import Runner, runner_for
from keras_xla_dist.integration.steps.traces import Traces
from keras_xla_dist.integration.workers import alignment

_STEP_OF = {"fit": "train", "evaluate": "test", "predict": "predict"}
# This thread's calls, the innermost last. None is the loop of a model that Keras runs itself.
_calls: contextvars.ContextVar[tuple["Call | None", ...]] = contextvars.ContextVar(
    "calls", default=()
)


def current(engine: Engine) -> "Call | None":
    return next((call for call in reversed(_calls.get()) if call and call.engine is engine), None)


@contextlib.contextmanager
def around_loops(engine: Engine | None) -> Iterator[None]:
    """Makes each of Keras's own loops a call, beneath any overrides that change its arguments."""

    def loop(method: str, original: Any, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if engine is None or model is not engine.model:
            with _entered(None):
                return original(model, *args, **kwargs)
        names = list(inspect.signature(original).parameters)[1:]
        with Call(engine, method, dict(zip(names, args, strict=False)) | kwargs).open():
            return original(model, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in _STEP_OF if engine else ():
            stack.enter_context(hooked(trainer_class(), name, functools.partial(loop, name)))
        if engine:
            stack.enter_context(tasks.taking_rows(engine))
        yield


def around_batch(engine: Engine | None) -> contextlib.AbstractContextManager[Any]:
    return Call(engine, "batch", {}).open() if engine else contextlib.nullcontext()


def run_steps(engine: Engine, kind: str, source: Any) -> Any:
    """Replaces Keras's step functions. `source` is an iterator, or a list to predict on."""
    call = current(engine)
    if call and _STEP_OF.get(call.method, kind) == kind:
        return call.run(kind, source)
    with around_batch(engine) as call:
        return call.run(kind, source)


class Call:
    """Runs one call. A nested call, such as validation, shares the outer one's log and meeting."""

    def __init__(self, engine: Engine, method: str, arguments: dict[str, Any]) -> None:
        self.engine = engine
        self.method = method
        self._arguments = arguments
        self._outer = outer = current(engine)
        notices = engine.notices if method == "batch" else Notices(engine.notices)
        self.log: StepLog = outer.log if outer else StepLog(notices)
        self.sync: WorkerSync = outer.sync if outer else WorkerSync(engine)
        self._progress = Progress(first_epoch=arguments.get("initial_epoch", 0))
        self.epoch_count: int = outer.epoch_count if outer else arguments.get("epochs", 1)
        self._epochs: Any = None
        self._declare: declared.Declare = declared.as_it_is
        self._last_logs: Any = {}
        self._metric_state: Any = None  # A backup's, until the step has made the metrics.
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def open(self) -> Iterator["Call"]:
        engine, enter = self.engine, self._cleanup.enter_context
        with _entered(self), self._cleanup:
            if self._outer is None:
                checks.check_trainable_setup(engine.model)
                if engine.has_peers:
                    enter(self.sync.held(self.method, self._arguments))
                if engine.has_peers and accumulation.unsettled(engine):
                    alignment.align(engine)  # The chief may have loaded other sums since.
                accumulation.settle(engine)  # An error may have ended the last call.
                sharding.refresh(engine)
                enter(memory.explaining_exhaustion(engine, self.method in ("fit", "batch")))
            if self.method != "batch":
                engine.changes.is_due = True  # The callbacks that begin a loop may assign.
                enter(hooked(keras_private.EpochIterator, "__init__", self._make_epochs))
                enter(hooked(keras.callbacks.CallbackList, "__init__", self._make_callbacks))
                enter(metrics.read_together(engine))
            yield self
            self.log.notices.faults.look()

    def build(self, epochs: Any) -> None:
        """Builds what Keras would have built before the first callback runs."""
        engine, self._epochs = self.engine, epochs
        self._declare = declared.by_adapter(epochs.data_adapter)
        if not engine.replicas.has_strategy or engine.runs_eagerly:
            return
        if not engine.model.built:
            self._build_by_tracing()
        if self.method == "fit" and engine.has_stock_train_step:
            room.build_optimizer(engine, self.log.notices)

    def run(self, kind: str, source: Any) -> Any:
        engine, is_fitting = self.engine, self.method == "fit"
        if is_fitting:
            self.sync.feed = source if isinstance(source, Feed) else None
        auto_steps = engine.auto_steps if is_fitting else None
        count = auto_steps.steps_per_call if auto_steps else engine.model.steps_per_execution
        group = [
            self._declare(item)
            if isinstance(item, Batch)
            else next(self.sync.announced(Feed(engine, iter([item]))))
            for item in itertools.islice(source, count)
        ]
        if not group:
            raise StopIteration
        try:
            with auto_steps.timing() if auto_steps else contextlib.nullcontext():
                result = self._run_filled(kind, group)
        except tf.errors.OutOfRangeError as error:
            if not self._progress.is_backed_up:
                raise
            # Keras would take it for the end of the data, and back up a half-made step.
            raise RuntimeError(
                f"A training step failed, so no backup is written: {error.message}\nIf the "
                "step reads from an iterator of its own, `repeat()` that dataset."
            ) from error
        if self._progress.is_backed_up:  # A backup's callback waits for each step's logs anyway.
            self.log.notices.faults.look()
        self._progress.steps_done += len(group)
        return result

    def _run_filled(self, kind: str, group: list[Batch]) -> Any:
        """Runs a step for each batch that has rows."""
        filled = [batch for batch in group if not batch.is_empty]
        if kind != "predict" and not filled:
            return self._last_logs
        # Only a step knows the shapes of its predictions.
        steps = filled or [batches.with_a_row(group[0], self.engine.replicas)]
        runner = runner_for(self.engine, kind, self.log)
        if self.engine.has_peers:
            trace = functools.partial(self._trace, runner, steps[0]) if kind == "train" else None
            alignment.before_step(self.engine, trace)
        if self._metric_state and self._progress.steps_done:
            self._restore_metrics(runner, steps[0])
        self._metric_state = None
        self._last_logs = self._run_in_room(runner, kind, steps)
        return self._last_logs if filled else batches.take_rows(self._last_logs, 0, 0)

    def _run_in_room(self, runner: Runner, kind: str, steps: list[Batch]) -> Any:
        """Shards variables first, if the best plan that fits the memory needs that."""
        engine, compares_workers = self.engine, self.sync.must_compare(kind)
        while True:
            saving = 0
            try:
                return runner.run(steps, self.log, compares_workers, self._job_steps)
            except NeedsSaving as need:
                saving = need.count
            except CannotShard as error:
                sharding.recover(engine, error, engine)
            except MemoryLimitError as error:
                refusal = memory.with_breakdown(engine, kind == "train", error)
                with contextlib.suppress(WorkerError):  # The others may not have been refused.
                    room.give_back(engine)
                raise refusal from None
            if saving:
                rehearsals.make_room(engine, steps[0], saving, self.log)
            runner = runner_for(engine, kind, self.log)

    @property
    def _job_steps(self) -> int | None:
        """Returns how many steps of this kind the job has, counting each epoch's validation."""
        steps = None if self._epochs is None else self._epochs.num_batches
        return steps * self.epoch_count if steps else None

    def _trace(self, runner: Runner, batch: Batch) -> None:
        """Makes the variables that the coming step would make."""
        if not self.engine.runs_eagerly:
            runner.traces.driver(runner.traces.fitted(batch))

    def _make_epochs(self, original: Any, epochs: Any, **arguments: Any) -> None:
        if _calls.get()[-1] is not self:
            return original(epochs, **arguments)
        # Only the training data, not the validation data, comes with class weights.
        progress = self._progress if "class_weight" in arguments else None
        source = take_over(epochs, self.engine, arguments, progress, self.method == "predict")
        self._cleanup.callback(source.close)
        self._epochs = epochs if self._epochs is None else self._epochs

    def _make_callbacks(
        self, original: Any, holder: Any, callbacks: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        engine = self.engine
        if kwargs.get("model") is engine.model:
            callbacks = keras.tree.flatten(callbacks or [])
            may_defer = self.method == "fit" and accumulation.can_defer(engine)
            if may_defer and accumulation.suits(engine, callbacks):
                self.log.defers_sums = True
                self._cleanup.enter_context(accumulation.settling_on_reads(engine))
            callbacks = supervision.for_this_worker(engine, callbacks)
            kwargs["add_progbar"] = kwargs.get("add_progbar") and engine.team.is_chief
            if self.method == "fit":
                supervising = supervision.supervising(
                    engine, callbacks, self._progress, self.sync, self
                )
                callbacks = self._cleanup.enter_context(supervising)
                callbacks = with_readable_bar(callbacks) if kwargs["add_progbar"] else callbacks
            if engine.replicas.have_own_memory:
                callbacks = [supervision.FaultCheck(self.log.notices.faults), *callbacks]
        original(holder, callbacks, *args, **kwargs)

    def _build_by_tracing(self) -> None:
        """Makes every variable that the step makes on its first call."""
        batch, kind = self._epochs.peek(), _STEP_OF[self.method]
        if batch is not None:
            batch = self._declare(batches.with_a_row(batch, self.engine.replicas))
            Traces(self.engine, kind, Variant()).build(batch)

    def build_for_restoring(self) -> None:
        model = self.engine.model
        are_built = all(optimizer.built for optimizer in optimizers_of(model))
        if not model.built or not (are_built or self.engine.has_stock_train_step):
            self._build_by_tracing()
        room.build_optimizer(self.engine, self.log.notices)

    def continue_metrics(self, state: Any) -> None:
        self._metric_state = state

    def skip_remaining_steps(self) -> None:
        no_turns = keras_private.epoch_calls.hooked(lambda original: iter(()), self._epochs)
        self._cleanup.enter_context(no_turns)

    def _restore_metrics(self, runner: Runner, batch: Batch) -> None:
        engine, state = self.engine, self._metric_state
        self._trace(runner, batch)
        if engine.runs_eagerly and not metrics.fits(engine, state):
            runner_for(engine, "test").run([batch], self.log, False)  # Changes no weight.
            engine.model.reset_metrics()
        metrics.restore(engine, state)


@contextlib.contextmanager
def _entered(call: Call | None) -> Iterator[None]:
    token = _calls.set((*_calls.get(), call))
    try:
        yield
    finally:
        _calls.reset(token)
