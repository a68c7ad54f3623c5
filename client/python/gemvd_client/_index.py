"""Nearest-neighbour search over one weight, with calls like those of a faiss index."""

from __future__ import annotations

import math
import operator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ._arrays import ArrayLike, as_array
from ._client import Client
from ._errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from ._masks import RowMask, bits_of
from ._nvfp4 import Floats, tensor_scale_for
from ._request import TopK
from ._rows import row_numbers, rows_per_message
from ._space import Metric, Space
from ._weights import WeightInfo
from ._wire import MAX_MESSAGE_BYTES, MAX_TOP_K, MAX_VECTORS

RowNumbers = NDArray[np.int64]

# The weight's metadata. A weight has at least one row, so an empty index is a row of zeros with
# _EMPTY, which the first `add` replaces. That key's value is `max_value`, or 0 for none.
_METRIC, _DIMENSION, _EMPTY = "index.metric", "index.dimension", "index.empty"

# That row's bias, by which a search knows it, even on a server that has yet to see the first `add`.
_EMPTY_SCORE = np.finfo(np.float32).min

# How much larger than the first rows' values those of later rows may be. A power of two changes
# only the block scales' exponents, so it costs no precision.
_HEADROOM = 16

_CANDIDATES_PER_RESULT = 4


class Index:
    """A table of vectors on gemvd, every row of which is scored for each query.

    `Index(client, id)` opens one, and `Index.create` makes one. A plain weight of one matrix opens
    as an index of inner products. Rows are numbered from 0 as they are added, and never renumbered.
    Threads may share an Index, and any number of processes may search and change the same one.

    Args:
        search_scales: Whether rows that this object writes are quantized with a search of scales,
            which takes about four times as long and gives better recall.
    """

    def __init__(self, client: Client, weight_id: str, *, search_scales: bool = True) -> None:
        self._client = _checked_client(client)
        self._search_scales = search_scales
        self._weight = client.get_weight(weight_id)
        self._space = _space_of(self._weight)

    @classmethod
    def create(
        cls,
        client: Client,
        weight_id: str,
        dimension: int,
        metric: Metric = "ip",
        *,
        vectors: ArrayLike | None = None,
        max_value: float | None = None,
        replace: bool = False,
        search_scales: bool = True,
    ) -> Index:
        """Makes an index, empty or with `vectors` as its first rows.

        Args:
            metric: "ip" (inner product), "cosine" or "l2" (squared distance).
            max_value: The largest magnitude that an element may ever have: by default, 16 times the
                largest in the first rows. Cosine needs none.
            replace: Takes the place of whatever the id holds, in one step.
        """
        _checked_client(client)
        space = Space(operator.index(dimension), metric)
        if metric == "cosine" and max_value is not None:
            raise InvalidArgumentError("max_value does not apply to cosine, which scales each row")
        if max_value is not None and not 0 < max_value < math.inf:
            raise InvalidArgumentError(f"max_value is {max_value}; it must be finite and positive")
        if vectors is not None and space.shape_of("vectors", vectors) != (0,):
            _upload(client, weight_id, space, vectors, max_value, search_scales, replace=replace)
        else:
            metadata = {**_metadata_of(space), _EMPTY: str(float(max_value or 0))}
            row = np.zeros((1, space.k))
            client.upload(weight_id, row, bias=_EMPTY_SCORE, metadata=metadata, replace=replace)
        return cls(client, weight_id, search_scales=search_scales)

    @property
    def weight_id(self) -> str:
        return self._weight.weight_id

    @property
    def dimension(self) -> int:
        return self._space.dimension

    @property
    def metric(self) -> Metric:
        return self._space.metric

    def row_count(self) -> int:
        """How many rows have been added, with the removed ones: the length of a whole mask."""
        return _row_count(self._refresh())

    def __len__(self) -> int:
        """How many rows can be found."""
        weight = self._refresh()
        return _row_count(weight) - weight.removed_rows

    def __repr__(self) -> str:
        return f"Index({self.weight_id!r}, dimension={self.dimension}, metric={self.metric!r})"

    def add(self, vectors: ArrayLike) -> RowNumbers:
        """Appends [n, dimension] vectors, or one, durably. Returns their rows.

        All are checked before any is sent. Each 32 MiB of quantized rows is added in one step.
        """
        (count,) = self._space.shape_of("vectors", vectors) or (1,)
        if not count:
            return np.empty(0, np.int64)
        while _EMPTY in (weight := self._refresh()).metadata:
            max_value = float(weight.metadata[_EMPTY]) or None
            arguments = (self.weight_id, self._space, vectors, max_value, self._search_scales)
            try:
                self._adopt(
                    _upload(self._client, *arguments, replace=True, if_version=weight.version)
                )
                return np.arange(count, dtype=np.int64)
            except FailedPreconditionError:
                continue  # Another writer's rows came first.
        scale, step = weight.tensor_scales[0], rows_per_message(self._space.k)
        codes, scales, bias = self._space.encode(vectors, scale, self._search_scales)
        rows = np.empty(count, np.int64)
        for first in range(0, count, step):
            part = slice(first, first + step)
            weight = self._client.update_rows_nvfp4(
                self.weight_id,
                codes[part],
                scales[part],
                scale,
                bias=None if bias is None else bias[part],
            )
            rows[part] = np.arange(-len(codes[part]), 0) + self._adopt(weight).shape.m
        return rows

    def update(self, rows: ArrayLike, vectors: ArrayLike) -> None:
        """Overwrites rows in one step, and restores any of them that were removed."""
        weight = self._refresh()
        numbers, scale = self._existing("rows", rows), weight.tensor_scales[0]
        codes, scales, bias = self._space.encode(vectors, scale, self._search_scales)
        if len(numbers) != len(codes):
            raise InvalidArgumentError(f"rows has {len(numbers)} numbers for {len(codes)} vectors")
        if len(numbers):
            self._adopt(
                self._client.update_rows_nvfp4(
                    self.weight_id, codes, scales, scale, rows=numbers, bias=bias
                )
            )

    def remove(self, rows: ArrayLike) -> None:
        """Takes rows out of all later searches, in one step. `update` can use them again."""
        self._refresh()
        if len(numbers := np.unique(self._existing("rows", _as_array("rows", rows)))):
            self._adopt(self._client.update_rows(self.weight_id, remove=numbers))

    def reconstruct(self, rows: ArrayLike) -> Floats:
        """The vectors of one row or several, as quantized. For cosine, their length is about 1."""
        self._refresh()
        numbers, order = np.unique(self._existing("rows", rows), return_inverse=True)
        vectors = np.empty((len(numbers), self.dimension), np.float32)
        # One call for each run of consecutive rows.
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
        for start, end in zip(starts, [*starts[1:], len(numbers)]):
            stored = self._client.read_rows(self.weight_id, int(numbers[start]), end - start)
            if len(stored.removed):
                raise NotFoundError(f"row {stored.removed[0]} of {self.weight_id!r} is removed")
            vectors[start:end] = stored.dequantize()[:, : self.dimension]
        return vectors[order].reshape(*_as_array("rows", rows).shape, self.dimension)

    def search(
        self,
        queries: ArrayLike,
        k: int,
        *,
        allow: ArrayLike | None = None,
        rerank: ArrayLike | None = None,
        candidates: int | None = None,
    ) -> TopK:
        """The `k` best rows for [n, dimension] queries, or for one, as `(values, rows)`.

        Values are inner products or cosines, largest first, or squared distances, smallest first.
        Where fewer than `k` rows qualify, a list ends with rows of -1. Very many queries take
        several calls, and `weight_version` is empty if the index changed between those.

        Args:
            allow: The rows that may be returned, as a boolean for each row or as row numbers, of
                which -1 is ignored, or a RowMask. Rows past a mask's end are left out. A 2-D array,
                or a list of masks or lists, gives each query its own.
            rerank: The vectors as they were added, by row: an array, a memory map or a tensor. The
                best `candidates` rows, by default 4 * k, are scored again with them.
        """
        shape = (*self._space.shape_of("queries", queries), k)
        wanted = _candidates(k, candidates, rerank is not None)
        x = self._space.prepared("queries", queries)
        masks = None if allow is None else self._masks(allow, len(x))
        scores, rows, version = self._scan(x, wanted, masks)
        values = self._space.values_of(x, scores)
        if rerank is not None:
            self._rerank(x, values, rows, rerank)
        return TopK(values[:, :k].reshape(shape), rows[:, :k].reshape(shape), version)

    def _scan(
        self, x: Floats, k: int, masks: list[RowMask | bytes] | None
    ) -> tuple[Floats, RowNumbers, str]:
        """The server's [n, k] scores and rows, and their version, in as many calls as it takes."""
        scores = np.full((len(x), k), -np.inf, np.float32)
        rows = np.full((len(x), k), -1, np.int64)
        own_masks = masks if masks and len(masks) > 1 else None
        # A result takes 4 bytes, and its row up to 5.
        mask_bytes = max((bits_of(mask).size for mask in own_masks or ()), default=0)
        query_bytes = max(4 * self._space.k + mask_bytes, 9 * k)
        step = min(max(MAX_MESSAGE_BYTES // 2 // query_bytes, 1), MAX_VECTORS)
        versions = set()
        for first in range(0, len(x), step):
            part = slice(first, first + step)
            best = self._client.gemv(
                self.weight_id, x[part], top_k=k, row_masks=own_masks[part] if own_masks else masks
            )
            versions.add(best.weight_version)
            # Someone else has changed it, and may have put another kind of index in its place.
            if best.weight_version != self._weight.version:
                self._refresh()
            scores[part, : best.rows.shape[1]], rows[part, : best.rows.shape[1]] = best
        empty = scores[:, 0] == _EMPTY_SCORE
        scores[empty], rows[empty] = -np.inf, -1
        return scores, rows, versions.pop() if len(versions) == 1 else ""

    def _rerank(self, x: Floats, values: Floats, rows: RowNumbers, vectors: ArrayLike) -> None:
        """Scores each query's rows again and sorts them, in place."""
        shape = tuple(getattr(vectors, "shape", ()))
        if len(shape) != 2 or shape[1] != self.dimension or rows.max(initial=-1) >= shape[0]:
            raise InvalidArgumentError(
                f"rerank has shape {shape}; it must be an array with every row of the index: "
                f"({_row_count(self._weight)}, {self.dimension})"
            )
        for query, its_values, its_rows in zip(x, values, rows):
            found = np.sort(its_rows[its_rows >= 0])
            originals = self._space.prepared("a query's candidates in rerank", vectors[found])
            exact = self._space.exact_values(query, originals)
            order = np.argsort(exact if self.metric == "l2" else -exact, kind="stable")
            its_values[: len(found)], its_rows[: len(found)] = exact[order], found[order]

    def _masks(self, allow: ArrayLike, queries: int) -> list[RowMask | bytes]:
        """One packed mask for all queries, or one for each."""
        if isinstance(allow, RowMask):
            nested = False
        elif isinstance(allow, (list, tuple)):
            nested = bool(allow) and (
                isinstance(allow[0], RowMask) or _as_array("allow", allow[0]).ndim > 0
            )
        else:
            allow = _as_array("allow", allow)
            nested = allow.ndim > 1
        if nested and len(allow) not in (1, queries):
            raise InvalidArgumentError(f"allow has {len(allow)} masks for {queries} queries")
        return [self._mask(one) for one in (allow if nested else [allow])]

    def _mask(self, one: ArrayLike) -> RowMask | bytes:
        if isinstance(one, RowMask):
            self._check_mask_length(one.row_count)
            return one
        allow = _as_array("allow", one)
        if allow.dtype == np.uint8:
            raise InvalidArgumentError(
                "allow is uint8, so it may be packed bits: give booleans, a RowMask, or row "
                "numbers of a wider type"
            )
        if allow.ndim > 1 or (allow.dtype == np.bool_ and not allow.ndim):
            raise InvalidArgumentError(
                f"allow holds an array of shape {allow.shape}; give a boolean for each row, or row "
                "numbers"
            )
        if allow.dtype == np.bool_:
            self._check_mask_length(len(allow))
            return np.packbits(allow, bitorder="little").tobytes()
        numbers = self._existing("allow", allow[allow != -1])
        if len(numbers) > 2 and numbers.max() <= 1:
            raise InvalidArgumentError(
                "allow holds only zeros and ones, so it may be a mask: convert it to booleans"
            )
        mask = np.zeros(numbers.max(initial=-1) + 1, np.bool_)
        mask[numbers] = True
        return np.packbits(mask, bitorder="little").tobytes()

    def _check_mask_length(self, length: int) -> None:
        if length > _row_count(self._weight) and length > (count := self.row_count()):
            raise InvalidArgumentError(f"allow has {length} booleans for {count} rows")

    def _existing(self, name: str, rows: ArrayLike) -> RowNumbers:
        numbers = row_numbers(name, rows)
        last = numbers.max(initial=-1)
        if last >= _row_count(self._weight) and last >= (count := self.row_count()):
            raise InvalidArgumentError(f"{name} has row {last}, but the index has {count} rows")
        return numbers

    def _refresh(self) -> WeightInfo:
        return self._adopt(self._client.get_weight(self.weight_id))

    def _adopt(self, weight: WeightInfo) -> WeightInfo:
        if (space := _space_of(weight)) != self._space:
            raise FailedPreconditionError(
                f"{self.weight_id!r} now has dimension {space.dimension} and metric "
                f"{space.metric!r}; open it again"
            )
        self._weight = weight
        return weight


def _checked_client(client: object) -> Client:
    if not isinstance(client, Client):
        raise InvalidArgumentError(f"an Index takes a Client, not {type(client).__name__}")
    return client


def _as_array(name: str, values: ArrayLike) -> NDArray[Any]:
    return as_array(name, list(values) if isinstance(values, (set, frozenset)) else values)[0]


def _row_count(weight: WeightInfo) -> int:
    return 0 if _EMPTY in weight.metadata else weight.shape.m


def _metadata_of(space: Space) -> dict[str, str]:
    return {_METRIC: space.metric, _DIMENSION: str(space.dimension)}


def _space_of(weight: WeightInfo) -> Space:
    try:
        dimension = int(weight.metadata.get(_DIMENSION, weight.shape.k))
        space = Space(dimension, cast(Metric, weight.metadata.get(_METRIC, "ip")))
    except ValueError as error:
        raise FailedPreconditionError(f"{weight.weight_id!r} is no index: {error}") from None
    needs_bias = space.metric == "l2" or _EMPTY in weight.metadata
    if (weight.shape.l, weight.shape.k, weight.has_bias) != (1, space.k, needs_bias):
        raise FailedPreconditionError(
            f"{weight.weight_id!r} is no index: with metric {space.metric!r} it must be one matrix "
            f"with K={space.k} and {'a' if needs_bias else 'no'} bias"
        )
    return space


def _upload(
    client: Client,
    weight_id: str,
    space: Space,
    vectors: ArrayLike,
    max_value: float | None,
    search_scales: bool,
    **options: Any,
) -> WeightInfo:
    """Stores an index's first rows, which settles its tensor scale."""
    if max_value is None:
        max_value = 1 if space.metric == "cosine" else _HEADROOM * space.largest_magnitude(vectors)
    if not max_value:
        raise InvalidArgumentError(
            "the first vectors are all zeros, so the index needs a max_value"
        )
    scale = float(tensor_scale_for(np.float32(min(max_value, float(np.finfo(np.float32).max)))))
    codes, scales, bias = space.encode(vectors, scale, search_scales)
    return client.upload_nvfp4(
        weight_id, codes, scales, scale, bias=bias, metadata=_metadata_of(space), **options
    )


def _candidates(k: int, candidates: int | None, reranks: bool) -> int:
    """How many rows to ask the server for."""
    if not 1 <= operator.index(k) <= MAX_TOP_K:
        raise InvalidArgumentError(f"k is {k}; it must be from 1 to {MAX_TOP_K}")
    if candidates is None:
        return min(_CANDIDATES_PER_RESULT * k, MAX_TOP_K) if reranks else k
    if not reranks:
        raise InvalidArgumentError("candidates needs rerank")
    if not k <= operator.index(candidates) <= MAX_TOP_K:
        raise InvalidArgumentError(
            f"candidates is {candidates}; it must be from {k} to {MAX_TOP_K}"
        )
    return candidates
