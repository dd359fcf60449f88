"""What the package raises and warns."""


class NotCompilableError(RuntimeError):
    """`jit_compile=True` was asked for, and XLA cannot run some of the step's arithmetic."""


class FallbackWarning(UserWarning):
    """Some floating-point arithmetic runs without XLA. The results are unaffected."""


class WorkerError(RuntimeError):
    """Another worker died, stalled, or runs a different model or step."""
