"""Steps of realistic widths, as XLA compiles them for an H100. None of them runs.

`benchmarks/gpu_compiler/install` gets the compiler. With `KXD_RECORD_COUNTS=1`, the tests write
down each step's figures in place of comparing them.
"""

import functools
import json
import math
import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.gpu_compiler import programs, steps
from benchmarks.gpu_compiler.jobs import Bert, Cnn, Llama, PaddedLlama, Table
from keras_xla_dist.core.memory import blocks, footprint, fusion, planner
from keras_xla_dist.core.memory.choices import Choice
from keras_xla_dist.core.private.tf_private import tf_private
from keras_xla_dist.integration.engine import Sharding
from tests.dry_run import fails
from tests.support import mirrored

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]
RECORDED = Path(__file__).with_name("gpu_compiler_figures.json")
# The compiler is pinned, but a new patch of Keras or TensorFlow may spell a step differently.
LEEWAY = 1.02
SMALLEST_COPY = 2**16  # Bytes. XLA copies some scalars, such as the step count.

ADAMW = keras.optimizers.AdamW
TABLE = Table(4096, "float32", keras.optimizers.Adam)
STEPS = {
    "LoRA": (Llama(2, layers=1, adapters="lora"), Sharding.NONE),
    "QLoRA": (Llama(2, layers=1, adapters="qlora"), Sharding.NONE),
    "BERT, float16, clipped": (
        Bert(32, "mixed_float16", functools.partial(ADAMW, global_clipnorm=1.0), layers=1),
        Sharding.NONE,
    ),
    "BERT, accumulated": (
        Bert(32, optimizer=functools.partial(ADAMW, gradient_accumulation_steps=4), layers=1),
        Sharding.NONE,
    ),
    "CNN": (Cnn(64), Sharding.NONE),
    "table": (TABLE, Sharding.NONE),
    "sharded optimizer": (Llama(2, layers=1), Sharding.OPTIMIZER),
    "sharded weights": (Llama(2, layers=1), Sharding.WEIGHTS),
}
SAVINGS = {
    "as written": Choice(),
    "recomputed": Choice(share=1),
    "4 tiles": Choice(parts=4),
    "16 tiles": Choice(parts=16),
    "4 tiles, recomputed": Choice(parts=4, share=1),
    "16 tiles, recomputed": Choice(parts=16, share=1),
    "micro-batches": Choice(rows=1),
    "micro-batches, 4 tiles": Choice(rows=1, parts=4),
}


def planned(job, replicas=2, sharding=Sharding.NONE):
    return steps.planned(job.build, job.data(replicas), mirrored(replicas), sharding)


@pytest.fixture(scope="class")
def llama():
    with planned(Llama(2)) as step:
        yield step


def assert_loops_are_counted(compiled):
    counts = [count for program in compiled for count in program.trip_counts]
    assert None not in counts, "A GPU would ask the host after each trip of a loop."


def assert_nothing_is_copied(compiled):
    sizes = [size for program in compiled for size in program.copied_variables]
    assert max(sizes, default=0) < SMALLEST_COPY, f"An update copies variables of {sizes} bytes."


def assert_planner_knows_the_memory(step, choice):
    """Near the limit it asks XLA. Elsewhere it trusts its estimate, with a margin."""
    needed, estimate = step.figures(choice).memory, step.estimated(choice)
    assert needed <= step.decided_by(choice) <= 1.2 * needed, "It misreads XLA."
    trusted = step.resident + planner._MARGIN_ON_DEVICES * (estimate - step.resident)
    assert needed <= trusted and estimate <= 1.2 * needed, f"It estimates {estimate} for {needed}."


def assert_as_recorded(name, figures):
    found = {"memory": figures.memory, "launches": figures.launches}
    found["bytes moved"] = figures.total("bytes")
    table = json.loads(RECORDED.read_text())
    if os.environ.get("KXD_RECORD_COUNTS"):
        table[name] = found
        lines = (f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    is_within = all(found[key] <= LEEWAY * most for key, most in table[name].items())
    assert is_within, f"The step needs {found}, and needed {table[name]}."


def assert_fit_for_an_h100(name, step, choice):
    figures = step.figures(choice)
    assert figures.programs, "Nothing is compiled."
    assert_loops_are_counted(figures.programs)
    assert_nothing_is_copied(figures.programs)
    assert_planner_knows_the_memory(step, choice)
    assert_as_recorded(name, figures)


def assert_near_the_best(step, limit, choice):
    known = map(step.figures, SAVINGS.values())
    best = min(figures.total("seconds") for figures in known if figures.memory <= limit)
    chosen = step.figures(choice)
    assert chosen.memory <= limit, f"{choice} does not fit {limit}."
    assert chosen.total("seconds") <= 1.05 * best, f"{choice} is too slow under {limit}."


def compiled(function, *arguments):
    lower = tf.function(function, jit_compile=True).experimental_get_compiler_ir(*arguments)
    return programs.compiled(lower("hlo_serialized"))


@pytest.mark.parametrize("name", STEPS)
def test_every_kind_of_step_suits_an_h100(name):
    job, sharding = STEPS[name]
    with planned(job, sharding=sharding) as step:
        assert_fit_for_an_h100(name, step, step.decision.choice)


class TestSavingMemory:
    @pytest.mark.parametrize("name", SAVINGS)
    def test_each_saving_suits_an_h100_and_saves(self, llama, name):
        choice = SAVINGS[name]
        assert_fit_for_an_h100(f"Llama, {name}", llama, choice)
        figures = llama.figures(choice)
        assert any(one.trip_counts for one in figures.programs) == bool(choice.rows or choice.parts)
        assert choice == Choice() or figures.memory < 0.95 * llama.figures(Choice()).memory

    def test_under_any_limit_the_plan_is_nearly_the_fastest_that_fits(self, llama):
        needs = [llama.figures(choice).memory for choice in SAVINGS.values()]
        for limit in map(int, 1.01 * np.linspace(min(needs), max(needs), 8)):
            assert_near_the_best(llama, limit, llama.chosen(limit))

    def test_micro_batches_are_never_taken_on_an_estimate_alone(self, llama):
        def misjudged(choice):
            return planner.Usage((9 if choice.rows else 2) * 10**9, 0, {})

        with (
            mock.patch.object(llama.planner, "measured", misjudged),
            mock.patch.object(llama.planner, "_leanest", return_value=(Choice(rows=1), 0)),
            mock.patch.object(llama.planner, "_fastest", return_value=(Choice(rows=1), 0)),
            mock.patch.object(planner, "_MARGIN_ON_DEVICES", 0),
        ):
            assert llama.chosen(llama.resident + 2 * 10**9).rows is None

    def test_it_finds_a_plan_that_saves_more_than_it_must(self, llama):
        with fails("too slow"):
            assert_near_the_best(llama, llama.figures(Choice()).memory, Choice(parts=16))

    def test_it_finds_a_step_that_has_grown(self, llama):
        with fails("and needed"):
            assert_as_recorded("Llama, as written", llama.figures(Choice(share=1)))


@pytest.mark.parametrize("job", [Llama(2, layers=1, words=128_256), TABLE], ids=["Llama", "table"])
def test_one_replica_needs_no_more_than_stock_keras(job):
    with planned(job, replicas=1) as step:
        ours = step.figures(step.decision.choice)
    stock = steps.of_stock_keras(job.build, job.data(1))
    assert ours.total("seconds") <= 1.03 * stock.total("seconds")
    assert ours.memory <= 1.03 * stock.memory


def test_parts_cost_a_deep_model_little_time_and_memory():
    with planned(Llama(2, layers=6)) as step:
        parts = step.figures(Choice())
        step.planner.written.cache_clear()
        with mock.patch.object(blocks, "_GPU_LAUNCH", math.inf):
            whole = step._figures(Choice())
    assert len(set(map(id, parts.programs))) < len(parts.programs) > len(whole.programs)
    assert parts.total("seconds") <= 1.03 * whole.total("seconds")
    assert parts.memory <= 1.05 * whole.memory


def test_sharded_weights_save_memory_where_activations_take_the_most():
    job = Llama(8, words=128_256)
    with planned(job) as whole, planned(job, sharding=Sharding.WEIGHTS) as sharded:
        assert sharded.figures(Choice()).memory < whole.figures(Choice()).memory


def test_it_finds_an_estimate_that_is_made_for_cpus():
    with (
        mock.patch.object(footprint, "Gpu", fusion.Cpu),
        planned(STEPS["LoRA"][0]) as step,
        fails("It estimates"),
    ):
        assert_planner_knows_the_memory(step, Choice())


def test_it_finds_an_update_that_copies_its_tables():
    with (
        mock.patch.object(tf_private.xla, "optimization_barrier", lambda *values: values),
        planned(TABLE) as step,
        fails("copies variables"),
    ):
        assert_nothing_is_copied(step.figures(Choice()).programs)


def test_it_finds_a_loop_whose_length_only_the_gpu_knows():
    def halve(x):
        return tf.while_loop(lambda x: tf.reduce_max(x) > 1, lambda x: [x / 2], [x])

    with fails("after each trip"):
        assert_loops_are_counted([compiled(halve, tf.ones(8))])


def test_it_finds_a_region_that_does_not_compile():
    def call(x):
        return tf_private.xla.custom_call_v2("no such kernel", [x], [tf.TensorSpec([8])])

    with pytest.raises(programs.NotCompiled):
        compiled(call, tf.ones(8))


def test_pieces_take_less_than_half_the_time_and_no_more_memory():
    job = PaddedLlama(16, layers=1, real=(500, 240, 220, *[120] * 29))
    with planned(job) as step:
        whole = step.figures(Choice())
    with steps.planned(job.build, job.data(2), mirrored(), job_steps=10**5) as step:
        pieces = step.in_pieces()
    assert 2 * pieces.total("seconds") < whole.total("seconds") and pieces.memory <= whole.memory
    assert_nothing_is_copied(pieces.programs)
    assert_loops_are_counted(pieces.programs)
