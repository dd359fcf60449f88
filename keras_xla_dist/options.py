"""Defines the settings that users can change, and refuses invalid values."""

import dataclasses
import math
import numbers
from typing import Any, Literal

from keras_xla_dist.words import size_in_bytes

JitCompile = bool | Literal["auto"]

NO_BFLOAT16 = (
    "TensorFlow cannot sum bfloat16 between GPUs, with NCCL or with the ring. Use "
    '`Options(compression="float16")`, which halves the bytes too, under any dtype policy.'
)
_FEWEST_BYTES = 1024  # A smaller number was probably meant as gigabytes, or as a fraction.
_CHOICES = {
    "sparse": ("auto", "dense", "gather"),
    "compression": (None, "float16", "bfloat16"),
    "clip": ("after_sum", "before_sum"),
    "loss_is_scaled": (False, True),
    "batch_norm": ("auto", "replica", "global"),
    "collective": ("auto", "nccl", "ring"),
    "overlap": ("auto", True, False),
    "skip_padding": ("auto", True, False),
    "shard": (None, "optimizer", "weights"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How steps are compiled, and how replicas exchange their gradients.

    Args:
        sparse: The route of `tf.IndexedSlices` gradients. `"dense"` all-reduces the whole
            table, `"gather"` sends only the rows in use, and `"auto"` takes, for each
            variable, the route that moves fewer bytes.
        compression: `"float16"` or `"bfloat16"` halves the bytes of dense float32 gradients, and
            rounds them. `"bfloat16"` is for CPUs only.
        clip: `"after_sum"` clips the summed gradient, as one device does. `"before_sum"`
            clips each replica's share, which gives another result.
        loss_is_scaled: `True` if `train_step` already scales its loss for several replicas,
            so that the replicas' losses add up to the loss of the global batch.
        batch_norm: `"global"` makes every `BatchNormalization` that of one device, at the cost of
            exchanges in each. `"replica"` normalises each replica's own rows, unless a layer is
            `synchronized`. `"auto"` is global if a replica has fewer than 16 rows, or if rows
            meet in the loss.
        bucket_bytes: Small tensors travel together in flat buffers of at most this size.
            0 sends every tensor alone.
        collective: `"nccl"` or `"ring"`. `"auto"` is NCCL if every replica has a GPU of its
            own, unless the strategy asks for the ring.
        timeout: Seconds to wait for another worker before raising `WorkerError`.
        max_shapes: How many shapes of input a step is compiled for. Further ones run without XLA,
            unless they keep coming. A short batch does not count.
        overlap: Whether to exchange the first gradients while the later ones are computed.
            `"auto"` does so between CPU workers whose link is slow.
        shard: `"optimizer"` has each of N replicas hold and update 1/N of the optimizer's state.
            `"weights"` divides the large weights and their gradients too.
        memory_limit: What weights, optimizer state and a step may take on each device, in bytes or
            as a size such as `"40GB"` or `"24GiB"`. It reads back as a number of bytes.
            The fastest plan that fits is taken. `None` is a GPU's own memory, and no limit on CPUs.
        skip_padding: Whether to leave out the trailing positions of each row that cannot affect the
            results. `"auto"` does so where that can be proved and saves time. `True` does so from
            the first step, and raises if it cannot be proved.
    """

    sparse: Literal["auto", "dense", "gather"] = "auto"
    compression: Literal["float16", "bfloat16"] | None = None
    clip: Literal["after_sum", "before_sum"] = "after_sum"
    loss_is_scaled: bool = False
    batch_norm: Literal["auto", "replica", "global"] = "auto"
    bucket_bytes: int = 64 * 2**20
    collective: Literal["auto", "nccl", "ring"] = "auto"
    timeout: float = 1800.0
    max_shapes: int = 32
    overlap: bool | Literal["auto"] = "auto"
    shard: Literal["optimizer", "weights"] | None = None
    memory_limit: Any = None  # An integer or None, once the options are made.
    skip_padding: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                spellings = " or ".join(f"`Options({name}={choice!r})`" for choice in choices)
                raise ValueError(f"Invalid `{name}`. Use {spellings}. Received: {name}={value!r}")
        for name, least, example in (("bucket_bytes", 0, "2**20"), ("max_shapes", 1, "64")):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(
                    f"`{name}` must be an integer of {least} or more, as in "
                    f"`Options({name}={example})`. Received: {name}={value!r}"
                )
        limit: Any = self.memory_limit
        if limit is not None:
            limit = size_in_bytes(limit) if isinstance(limit, str) else limit
            is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
            if not is_number or not _FEWEST_BYTES <= limit < math.inf:
                raise ValueError(
                    f"`memory_limit` must be None, a number of bytes ({_FEWEST_BYTES} or more) or "
                    'a size with its unit, as in `Options(memory_limit="24GB")`. '
                    f"Received: memory_limit={self.memory_limit!r}"
                )
            object.__setattr__(self, "memory_limit", int(limit))
        if (self.compression, self.collective) == ("bfloat16", "nccl"):
            raise ValueError(NO_BFLOAT16)
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(
                "`timeout` must be a positive number of seconds, as in `Options(timeout=600)`. "
                f"Received: timeout={self.timeout!r}"
            )


def checked_options(value: Any) -> Options:
    """Returns the `Options` that a `distribute_options` argument stands for."""
    if value is None:
        return Options()
    if not isinstance(value, Options):
        raise TypeError(
            "`distribute_options` must be a `keras_xla_dist.Options`, as in "
            f'`distribute_options=kxd.Options(sparse="gather")`. Received: {value!r}'
        )
    return value


def checked_jit_compile(value: Any) -> JitCompile:
    """Returns the mode that a `jit_compile` argument stands for."""
    if value == "auto":
        return "auto"
    if value is None or value in (True, False):
        return bool(value)
    raise ValueError(
        'Invalid `jit_compile`. Use `jit_compile="auto"`, `jit_compile=True` or '
        f"`jit_compile=False`. Received: jit_compile={value!r}"
    )
