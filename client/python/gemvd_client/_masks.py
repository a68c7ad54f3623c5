"""Masks, which say what rows a search may return. The wire has a bit for each row."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._arrays import ArrayLike, Packed, as_array
from ._errors import InvalidArgumentError


class KeptBits(np.ndarray):
    """A RowMask's packed bits. They never change, so a channel may keep a copy for later calls."""


class RowMask:
    """A boolean for each row, packed once for many searches: as `row_masks`, or an Index's `allow`.

    It belongs to no client, and never changes. A client that uses shared memory keeps a copy there.
    """

    def __init__(self, allowed: ArrayLike) -> None:
        booleans, kind = as_array("allowed", allowed)
        if booleans.dtype != np.bool_ or booleans.ndim != 1:
            raise InvalidArgumentError(
                f"allowed is {kind} of shape {booleans.shape}; it must hold a boolean for each row"
            )
        self.row_count = len(booleans)
        self._bits = np.packbits(booleans, bitorder="little").view(KeptBits)


def bits_of(mask: RowMask | bytes) -> Packed:
    return mask._bits if isinstance(mask, RowMask) else np.frombuffer(mask, np.uint8)


def packed_masks(row_masks: ArrayLike, batch_shape: tuple[int, ...]) -> list[Packed]:
    """One mask for all vectors or one for each."""
    listed: Any = row_masks if isinstance(row_masks, (list, tuple)) else [row_masks]
    types = set(map(type, listed))
    if packed_types := {each for each in types if issubclass(each, (RowMask, bytes))}:
        if packed_types != types:
            raise InvalidArgumentError("row_masks mixes packed masks with others")
        return [bits_of(mask) for mask in listed]
    masks, kind = as_array("row_masks", row_masks)
    if masks.dtype != np.bool_:
        raise InvalidArgumentError(
            f"row_masks is {kind}; it must hold a boolean for each row, or be a RowMask, or "
            "bytes with a bit for each"
        )
    if not masks.ndim or masks.shape[:-1] not in ((), (1,), batch_shape):
        raise InvalidArgumentError(
            f"row_masks has shape {masks.shape}; give one mask, [M], or one for each vector: "
            f"{batch_shape} + (M,)"
        )
    packed = np.packbits(masks, axis=-1, bitorder="little")
    return [np.ascontiguousarray(packed[vector]) for vector in np.ndindex(*masks.shape[:-1])]
