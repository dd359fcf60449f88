"""Lists the trials that `check` runs: one for each code path that a training job may take."""

import dataclasses
from typing import Literal

from keras_xla_dist.options import Options


@dataclasses.dataclass(frozen=True)
class Trial:
    """Describes the model, the data and the options of one trial."""

    name: str
    options: Options = dataclasses.field(default_factory=Options)
    has_table: bool = False
    # The model has large activations, and gets the lowest memory limit that fits.
    is_long: bool = False
    is_padded: bool = False  # The rows are sequences that end in padding.
    policy: str = "float32"
    accumulates: bool = False
    # The size of the last batch. A negative number counts back from a full batch.
    last_rows: int = -1
    # The largest difference in a weight that passes, as a fraction of the largest change that
    # training made. A replica's gradient lost or counted twice gives 0.1 or more.
    tolerance: float = 1e-3
    rival: Literal["stock Keras", "the default"] = "the default"  # The baseline for timing.


TRIALS = {
    trial.name: trial
    for trial in (
        Trial("dense", rival="stock Keras"),
        Trial("ring", Options(collective="ring")),
        Trial("nccl", Options(collective="nccl")),
        Trial("overlap", Options(overlap=True)),
        Trial("float16-compression", Options(compression="float16"), tolerance=3e-2),
        Trial("bfloat16-compression", Options(compression="bfloat16"), tolerance=3e-2),
        Trial("sparse", has_table=True, rival="stock Keras"),
        Trial("sparse-ring", Options(collective="ring"), has_table=True),
        Trial("sparse-as-dense", Options(sparse="dense"), has_table=True),
        Trial("sharded", Options(shard="optimizer")),
        Trial("sharded-ring", Options(shard="optimizer", collective="ring")),
        Trial("sharded-weights", Options(shard="weights")),
        Trial("sharded-table", Options(shard="weights", collective="ring"), has_table=True),
        Trial("accumulation", accumulates=True),
        Trial("mixed-float16", policy="mixed_float16", tolerance=3e-2),
        Trial("mixed-bfloat16", policy="mixed_bfloat16", tolerance=3e-2),
        Trial("short-batch", has_table=True, last_rows=1),
        Trial("memory-limit", is_long=True),
        Trial("padding", Options(skip_padding=True), has_table=True, is_padded=True),
    )
}
RESULT = "kxd check result: "  # Begins the lines in which a trial's process reports.
