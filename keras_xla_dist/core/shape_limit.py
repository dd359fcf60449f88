"""Keeps data of ever-changing shape from being compiled for ever."""

from keras_xla_dist.core.notices import Notices
from keras_xla_dist.errors import FallbackWarning, NotCompilableError
from keras_xla_dist.options import JitCompile


def too_many_shapes(subject: str, limit: int) -> str:
    return f"{subject} has had more than {limit} shapes, and XLA compiles for each"


def give_up_on_shapes(jit_compile: JitCompile, notices: Notices, subject: str, limit: int) -> None:
    """Warns that further shapes run without XLA, or raises if XLA was required."""
    problem = f"{too_many_shapes(subject, limit)}."
    cure = (
        "Pad the data to a few lengths, for example with "
        "`dataset.bucket_by_sequence_length(..., pad_to_bucket_boundary=True)`, "
        f"or raise `Options(max_shapes={limit})`"
    )
    if jit_compile is True:
        raise NotCompilableError(f'{problem} {cure}, or use `jit_compile="auto"`.')
    notices.remind(f"{problem} Further shapes run without XLA. {cure}.", FallbackWarning, "shapes")
