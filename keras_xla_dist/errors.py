"""Defines the package's exceptions and warnings."""


class NotCompilableError(RuntimeError):
    """XLA cannot run some arithmetic under `jit_compile=True`, or a version is not supported."""


class FallbackWarning(UserWarning):
    """Some floating-point arithmetic runs without XLA. The results are unaffected."""


class WorkerError(RuntimeError):
    """Another worker died, stalled, or runs a different model or step."""


class MemoryLimitError(RuntimeError):
    """No way to run the step fits a device's memory. `least_limit` is the bytes that would do."""

    def __init__(self, message: str, least_limit: int = 0) -> None:
        super().__init__(message)
        self.least_limit = least_limit


class MemoryPlanWarning(UserWarning):
    """The step runs in another way than expected, to fit the memory. The results are unaffected."""
