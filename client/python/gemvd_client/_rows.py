"""Rows of a stored weight: changing them and reading them back."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ._arrays import ArrayLike, Packed, as_array, as_bias, as_indices, as_nvfp4
from ._errors import InvalidArgumentError, ResourceExhaustedError
from ._nvfp4 import Floats, Nvfp4, checked_tensor_scale, dequantize, quantize
from ._weights import WeightInfo
from ._wire import MAX_MESSAGE_BYTES, MESSAGES, checked_text

# A message of this many rows is within the limit at any K.
_SAFE_ROWS = 64


@dataclass(frozen=True, eq=False)
class Rows:
    """Consecutive rows of one version of a weight, as they are stored."""

    codes: Packed  # [n, K/2]
    block_scales: Packed  # [n, K/16]
    tensor_scale: float
    bias: Floats | None  # [n], if the weight has one
    removed: NDArray[np.int64]  # The numbers of those that are removed. They read as zeros.
    weight_version: str

    def dequantize(self) -> Floats:
        """Their values, [n, K]."""
        return dequantize(self.codes, self.block_scales, self.tensor_scale)


class UpdateOptions(TypedDict, total=False):
    """The keywords that `update_rows` and `update_rows_nvfp4` share, which the latter describes."""

    rows: ArrayLike | None
    bias: ArrayLike | None
    remove: ArrayLike | None
    if_version: str


def rows_per_message(k: int) -> int:
    """As many as fill half a message, with a bias and a row number for each."""
    return MAX_MESSAGE_BYTES // 2 // (k * 9 // 16 + 9)


def row_numbers(name: str, rows: ArrayLike | None) -> NDArray[np.int64]:
    """One row number or any number of them, flat."""
    array, _ = as_array(name, () if rows is None else rows)
    return (as_indices(name, array) if array.size else array).astype(np.int64).ravel()


def quantize_for(weight: WeightInfo, matrix: ArrayLike, search_scales: bool) -> Nvfp4:
    """Rows that can join `weight`."""
    # The server sees only bytes, so it would take two rows of K/2 values for one of K.
    if (shape := as_array("the matrix", matrix)[0].shape)[-1:] != (weight.shape.k,):
        raise InvalidArgumentError(
            f"the matrix has shape {shape}; the rows of {weight.weight_id!r} have "
            f"{weight.shape.k} values"
        )
    return quantize(matrix, tensor_scale=weight.tensor_scales[0], search_scales=search_scales)


def update_request(
    weight_id: str,
    a: ArrayLike | None,
    sfa: ArrayLike | None,
    tensor_scale: ArrayLike | None,
    *,
    rows: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    remove: ArrayLike | None = None,
    if_version: str = "",
) -> Any:
    request = MESSAGES["UpdateRowsRequest"](
        weight_id=checked_text("weight_id", weight_id),
        if_version=checked_text("if_version", if_version),
        rows=row_numbers("rows", rows).tolist(),
        remove=row_numbers("remove", remove).tolist(),
    )
    if a is None and sfa is None:
        if rows is not None or bias is not None:
            raise InvalidArgumentError("rows and bias need the values of the rows to write")
        return request
    codes, scales = as_nvfp4(("a", "sfa"), a, sfa)
    if codes.ndim > 2:
        raise InvalidArgumentError(f"rows to write are [K] or [n, K], not {codes.ndim} dimensions")
    # On the wire, no row numbers would mean an append.
    if rows is not None and len(request.rows) != (count := codes.size // codes.shape[-1]):
        raise InvalidArgumentError(f"rows has {len(request.rows)} numbers for {count} rows")
    request.a, request.sfa = codes.tobytes(), scales.tobytes()
    request.tensor_scale = float(checked_tensor_scale(tensor_scale))
    if bias is not None:
        request.bias = as_bias(bias, codes.shape[:-1]).tobytes()
    if (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(
            f"the update has {size} bytes; the limit is {MAX_MESSAGE_BYTES}, so send fewer rows"
        )
    return request


def read_pages(
    call: Callable[[Any], Any],
    weight_id: str,
    first_row: int,
    count: int,
    matrix_index: int,
    weight_version: str,
) -> Rows:
    """Reads with as many calls of ReadRows as it takes, all of one version."""
    first_row, count, matrix_index = map(operator.index, (first_row, count, matrix_index))
    end = first_row + count
    if not (0 <= first_row < end < 1 << 32 and 0 <= matrix_index < 1 << 32):
        raise InvalidArgumentError(
            f"cannot read {count} rows from row {first_row} of matrix {matrix_index}"
        )
    request = MESSAGES["ReadRowsRequest"](
        weight_id=checked_text("weight_id", weight_id),
        weight_version=checked_text("weight_version", weight_version),
        matrix_index=matrix_index,
        first_row=first_row,
    )
    pages, page_rows = [], _SAFE_ROWS
    while request.first_row < end:
        request.count = min(page_rows, end - request.first_row)
        pages.append(page := call(request))
        request.first_row += request.count
        request.weight_version = page.weight_version
        page_rows = rows_per_message(len(page.sfa) // request.count * 16)

    def joined(field: str) -> Packed:
        return np.concatenate([np.frombuffer(getattr(page, field), np.uint8) for page in pages])

    return Rows(
        codes=joined("a").reshape(count, -1),
        block_scales=joined("sfa").reshape(count, -1),
        tensor_scale=pages[0].tensor_scale,
        bias=joined("bias").view("<f4") if pages[0].bias else None,
        removed=np.array([row for page in pages for row in page.removed], np.int64),
        weight_version=pages[0].weight_version,
    )
