"""Says which rows of a batch each replica holds, and deals them anew to even out the work."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.comm.collectives import HOST
from keras_xla_dist.core.padding import ladder
from keras_xla_dist.integration.data import batches
from keras_xla_dist.integration.data.batches import Batch


class Hands(NamedTuple):
    """The rows of each replica that this process knows of: all of them, if the batch is global."""

    places: list[np.ndarray]  # In the batch's parts, counted through. Filler rows are included.
    numbers: list[np.ndarray]  # In the global batch as the user gave it.
    real: np.ndarray  # The places of the rows that are not filler.
    local: slice  # The hands of this process's replicas.
    dealt: np.ndarray | None = None  # The numbers of all real rows in their new order, if any.


def as_given(batch: Batch, first_id: int) -> Hands:
    own = slice(first_id, first_id + len(batch.starts))
    replicas = range(len(batch.rows))[slice(None) if batch.is_global else own]
    places, numbers, real, first = [], [], [], 0
    for replica in replicas:
        # An idle replica runs on one row, which is the first unless it has a part of its own.
        held = batch.held[replica] if batch.is_global else max(batch.held[replica], 1)
        places.append(first + np.arange(held) if held else np.zeros(1, int))
        numbers.append(sum(batch.rows[:replica]) + np.arange(max(held, 1)))
        real.append(places[-1][: batch.rows[replica]])
        first += held
    return Hands(places, numbers, np.concatenate(real), own if batch.is_global else slice(None))


def dealt(batch: Batch, given: Hands, row_costs: np.ndarray) -> Hands:
    """Takes a global batch, and what the row in each of its places costs."""
    hands = ladder.dealt(row_costs[given.real], batch.rows)
    order = np.concatenate(hands)
    # As in any short batch, filler repeats a replica's last row.
    numbers = [
        np.pad(hand if len(hand) else order[:1], (0, len(places) - max(len(hand), 1)), "edge")
        for hand, places in zip(hands, given.places, strict=True)
    ]
    return given._replace(places=[given.real[own] for own in numbers], numbers=numbers, dealt=order)


def reordered(batch: Batch, hands: Hands) -> Batch:
    """Returns the batch with its rows where `hands` has them."""
    if hands.dealt is None:
        return batch
    order = np.concatenate([own for own, n in zip(hands.places, batch.held, strict=True) if n])
    leaves = enumerate(batches.leaves(batch.parts[0]))
    with tf.device(HOST):
        moved = [leaf if i in batch.odd_leaves else tf.gather(leaf, order) for i, leaf in leaves]
    return dataclasses.replace(
        batch, parts=(batches.with_leaves(batch.parts[0], moved),), placed=()
    )
