"""What a suite tells the runner: its jobs, its contenders, and how each contender trains."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# A trainer calls this with the loss after each call of its step. It returns whether to stop.
Tick = Callable[[float], bool]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """One contender, ready to train one job in this process."""

    train: Callable[[int, Tick], object]  # It is given the number of calls that will be timed.
    calls: int  # Of the step, in one round.
    warm_up: int = 2  # The calls before the first round.
    steps_per_call: int = 1
    average: Callable[[Sequence[float]], float] = statistics.median  # Of a round's calls.
    more_figures: Callable[[], dict[str, float]] = dict  # It is called after training.


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a contender's process is asked to do."""

    name: str
    job: Any
    folder: Path  # All contenders of the job share it.
    options: dict[str, Any]  # For `kxd.Options`.


@dataclasses.dataclass(frozen=True)
class Suite:
    """A set of jobs and contenders that make one table of the manual."""

    summary: str
    jobs: Mapping[str, Any]  # The job "tiny" only shows that the suite runs.
    contenders: Mapping[str, str]  # Titles by name. The table compares each with the first.
    trainer: Callable[[Entry], Trainer]
    figures: tuple[str, ...]  # The table's columns. Contenders are compared by the first.
    usual_jobs: Sequence[str]
    usual_contenders: Sequence[str] = ()  # By default, all.
    rounds: int = 3
    replicas: int = 2
    applies: Callable[[str, str], bool] = lambda contender, job: True
    # To take turns, all contenders of a job must fit in memory at once.
    takes_turns: Callable[[Any], bool] = lambda job: True
    prepare: Callable[[Any, Path], None] | None = None  # It runs first, in a process of its own.
    counts_loading: bool = False  # Whether the peak of memory includes building the model.
