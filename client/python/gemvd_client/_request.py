"""One product: from arrays to a GemvRequest, and from its results back to arrays.

A request is a serialized message of its small fields, and its large arrays as they are. Each
transport copies those once, straight to where it needs them.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict, TypeVar, Union

import numpy as np
from numpy.typing import NDArray

from ._arrays import ArrayLike, as_floats, as_indices, as_multipliers, as_nvfp4, to_float32
from ._errors import GemvdError, InvalidArgumentError
from ._layout import GEMV
from ._masks import KeptBits, packed_masks
from ._wire import FLOAT_TYPES, MESSAGES, checked_text, field_start, split_first_field, varint

FloatType = Literal["f32", "f16", "bf16"]
Values = NDArray["np.floating[Any]"]  # Quoted, as NumPy 1.21 cannot subscript it.


class _ValuesAndRows(NamedTuple):
    values: Values
    rows: NDArray[np.int64]


class TopK(_ValuesAndRows):
    """Each vector's best results, best first, and the rows that they come from.

    It unpacks as those two. `weight_version` is the version of the weight that gave them. Where
    masks and removals leave too few rows, a list ends with rows of -1.
    """

    weight_version = ""

    def __new__(cls, values: Values, rows: NDArray[np.int64], weight_version: str = "") -> TopK:
        result = super().__new__(cls, values, rows)
        result.weight_version = weight_version
        return result

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, weight_version={self.weight_version!r})"


Result = Union[Values, TopK]


class RequestOptions(TypedDict, total=False):
    """The keywords of Request, but for `top_k`, which changes the result's type."""

    b: ArrayLike
    sfb: ArrayLike
    b_scales: ArrayLike
    matrix_indices: ArrayLike
    c_type: FloatType
    weight_version: str
    row_masks: ArrayLike
    out: Values


# The field numbers of GemvRequest's arrays.
B, SFB, X, MASKS = 2, 3, 5, 12

# What the server fills a short list of top rows with.
_NO_ROW = (1 << 32) - 1

_F16, _F32 = np.dtype("<f2"), np.dtype("<f4")

_SomeRequest = TypeVar("_SomeRequest", bound="BaseRequest")


class BaseRequest:
    """What the transports need of a request, whether it is a product or a feed-forward layer."""

    # Its RPC, its field in a StreamGemvRequest, and its kind in a channel.
    _method: ClassVar[str]
    _stream_field: ClassVar[int]
    _kind: ClassVar[int]

    # The weight whose M is the width of the results, and all that it names.
    _weight_id: str
    _weight_ids: Sequence[str]
    _head: bytes
    _arrays: list[tuple[int, NDArray[Any]]]
    # Of the vectors as they were given, and of the results without their last axis.
    _shape: tuple[int, ...]
    _batch_shape: tuple[int, ...]
    _count: int
    _top_k = 0
    _out: Values | None

    def _set_result_type(self, name: str, given: FloatType | None, default: FloatType) -> None:
        if given is not None and given not in FLOAT_TYPES:
            raise InvalidArgumentError(f'{name} is {given!r}; it must be "f32", "f16" or "bf16"')
        self._c_type = given or default
        self._dtype = _F16 if self._c_type == "f16" else _F32
        self._value_size = 4 if self._c_type == "f32" else 2

    def _shallow_copy(self: _SomeRequest) -> _SomeRequest:
        """As `copy.copy`, in a fifth of its time."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        return other

    def _keep_arrays(self) -> None:
        self._arrays = [
            (field, array if isinstance(array, KeptBits) else array.copy())
            for field, array in self._arrays
        ]

    def _checked_out(self, out: Values) -> Values:
        if self._top_k:
            raise InvalidArgumentError("out cannot be given with top_k")
        if not (isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable):
            raise InvalidArgumentError("out must be a writable, C-contiguous NumPy array")
        if out.dtype != self._dtype or not out.ndim or out.shape[:-1] != self._batch_shape:
            raise InvalidArgumentError(
                f"out is {out.dtype} of shape {out.shape}; the result is {self._dtype} of shape "
                f"{self._batch_shape} + (M,)"
            )
        # Results may be written while vectors are still to be read.
        if any(np.may_share_memory(array, out) for _, array in self._arrays):
            BaseRequest._keep_arrays(self)
        return out

    def _check_width(self, width: int) -> None:
        if self._out is not None and self._out.shape[-1] != width:
            raise InvalidArgumentError(
                f'out has shape {self._out.shape}; weight "{self._weight_id}" has M={width}'
            )

    def _serialize(self, stream_id: int | None = None) -> bytes:
        """With an id, it comes inside a StreamGemvRequest."""
        pieces: list[Any] = [self._head]
        for field, array in self._arrays:
            pieces += field_start(field, array.nbytes), array
        if stream_id is not None:
            size = sum(memoryview(piece).nbytes for piece in pieces)
            pieces[:0] = b"\x08", varint(stream_id), field_start(self._stream_field, size)
        return b"".join(pieces)

    def _explained(self, error: GemvdError) -> GemvdError:
        """The server counts vectors of a wrong length in bytes; the caller gave a shape."""
        for name, length in (("x", "K"), ("b", "K/2")):
            if re.match(rf"{name} has \d+ bytes", str(error)):
                error.args = (f"{name} has shape {self._shape}, not [..., {length}]: {error}",)
        return error

    def _parse(self, reply: bytes) -> Result:
        c, rest = split_first_field(reply)
        return self._result_of(MESSAGES[f"{self._method}Response"].FromString(rest), c)

    def _result_of(self, response: Any, c: memoryview | None = None) -> Result:
        """`c` is the response's results, if they were parsed apart."""
        raise NotImplementedError

    def _result(
        self, memory: Any, offset: int, width: int, rows: NDArray[Any] | None, version: str
    ) -> Result:
        """A copy of the values that lie in `memory`."""
        shape = (*self._batch_shape, width)
        c: Values
        if self._c_type == "bf16":
            c = to_float32(np.ndarray(shape, "<i2", memory, offset), "bf16")
        else:
            c = np.ndarray(shape, self._dtype, memory, offset)
        if self._out is None:
            c = c.copy()
        else:
            self._check_width(width)
            self._out[...], c = c, self._out
        if rows is None:
            return c
        numbers = rows.astype(np.int64).reshape(shape)
        numbers[numbers == _NO_ROW] = -1
        return TopK(c, numbers, version)


class Request(BaseRequest):
    """The arguments of one `gemv`, for `stream_gemv`. It copies the arrays.

    Args:
        x: Float vectors, [K] or [..., K]. The result is [M] or [..., M].
        b, sfb: In place of `x`, NVFP4 vectors: [..., K/2] codes and [..., K/16] scales.
        b_scales: Multipliers for `b`: one for all vectors, or one for each.
        matrix_indices: The matrix that each vector multiplies, or one for all. Without it, either
            the weight has one matrix, or vector v multiplies matrix v. With one more axis
            than the vectors have, as in x[T, K] and [T, k], each vector multiplies k matrices.
        c_type: What results are rounded to: by default the type of `out`, or "f32". NumPy has no
            bfloat16, so those come as float32.
        out: A C-contiguous array of the result's shape, which is filled and returned.
        top_k: Makes the result a TopK of this many values for each vector, or M if that is less.
        weight_version: Raises FailedPreconditionError rather than use another version.
        row_masks: With `top_k`, the rows that may be returned: booleans, [M] for all vectors or
            [..., M] for each. Rows past a mask's end are left out. A mask may also be a RowMask,
            or bytes as `np.packbits(mask, bitorder="little")` packs it, or a list of those.
    """

    _method, _stream_field, _kind = "Gemv", 2, GEMV

    def __init__(
        self,
        weight_id: str,
        x: ArrayLike | None = None,
        *,
        b: ArrayLike | None = None,
        sfb: ArrayLike | None = None,
        b_scales: ArrayLike | None = None,
        matrix_indices: ArrayLike | None = None,
        c_type: FloatType | None = None,
        top_k: int | None = None,
        weight_version: str = "",
        row_masks: ArrayLike | None = None,
        out: Values | None = None,
    ) -> None:
        self._set_result_type("c_type", c_type, type_of_out(out) or "f32")
        if top_k is not None and not 1 <= operator.index(top_k) < 1 << 32:
            raise InvalidArgumentError(f"top_k is {top_k}; it must be from 1 to 8192")
        if (b is None) != (sfb is None) or (x is None) == (b is None):
            raise InvalidArgumentError("give either x, or both b and sfb")
        self._x_type, self._arrays = _nvfp4_arrays(b, sfb) if x is None else float_arrays(x)
        self._shape = self._arrays[0][1].shape
        self._batch_shape = self._shape[:-1]
        self._k: int = self._shape[-1] * (2 if x is None else 1)
        self._count = math.prod(self._batch_shape)
        self._weight_id = checked_text("weight_id", weight_id)
        self._version = weight_version and checked_text("weight_version", weight_version)
        self._weight_ids, self._top_k = (weight_id,), int(top_k or 0)
        self._scales = as_multipliers("b_scales", b_scales)
        if row_masks is not None:
            self._arrays += [(MASKS, mask) for mask in packed_masks(row_masks, self._batch_shape)]
        self._indices = None if matrix_indices is None else self._matrix_of_each(matrix_indices)
        self._out = None if out is None else self._checked_out(out)
        self._head = self._serialize_head()
        self._keep_arrays()

    def _matrix_of_each(self, matrix_indices: ArrayLike) -> NDArray[Any] | None:
        if not self._count and not np.size(matrix_indices):
            indices = np.zeros(np.shape(matrix_indices), int)
        else:
            indices = as_indices("matrix_indices", matrix_indices)
        if indices.size == 1:
            return np.full(self._count, indices.item())
        shape: tuple[int, ...] = indices.shape
        if shape != self._batch_shape:
            if self._batch_shape not in (shape[:-1], (*shape[:-1], 1)):
                raise InvalidArgumentError(
                    f"matrix_indices has shape {indices.shape}; give one index, or one for each "
                    f"vector: shape {self._batch_shape}, or k for each: {self._batch_shape} + (k,)"
                )
            self._select(np.repeat(np.arange(self._count), np.size(indices, -1)))
            self._batch_shape = shape
        return indices.flatten()

    def _select(self, vectors: slice | NDArray[Any]) -> None:
        """Keeps these vectors, with what belongs to each, as a flat list."""
        numbers = np.arange(self._count)[vectors].tolist() if self._has_lists() else []
        masks = [array for array in self._arrays if array[0] == MASKS]
        self._arrays = [
            (field, array.reshape(-1, array.shape[-1])[vectors])
            for field, array in self._arrays
            if field != MASKS
        ]
        self._arrays += [masks[v] for v in numbers] if len(masks) == self._count > 1 else masks
        if len(self._scales) == self._count > 1:
            self._scales = [self._scales[v] for v in numbers]
        self._count = len(self._arrays[0][1])
        self._batch_shape = (self._count,)

    def _has_lists(self) -> bool:
        return len(self._scales) > 1 or self._arrays[-1][0] == MASKS

    def _part(
        self, vectors: slice, indices: NDArray[Any] | None, version: str, out: Values
    ) -> Request:
        part = self._shallow_copy()
        part._select(vectors)
        part._indices = None if indices is None else indices[vectors]
        part._version, part._out = version, out
        part._head = part._serialize_head()
        return part

    def _result_of(self, response: Any, c: memoryview | None = None) -> Result:
        rows = np.fromiter(response.rows, np.uint32) if self._top_k else None
        return self._result(c or response.c, 0, response.width, rows, response.weight_version)

    def _serialize_head(self) -> bytes:
        head = _serialize_scalars(
            self._weight_id, self._x_type, self._count, self._c_type, self._top_k, self._version
        )
        if self._scales or self._indices is not None:
            indices = None if self._indices is None else self._indices.tolist()
            lists = MESSAGES["GemvRequest"](b_scales=self._scales, matrix_indices=indices)
            head += lists.SerializeToString()
        return head


class BorrowedRequest(Request):
    """For a call that ends before its caller can change the arrays."""

    def _keep_arrays(self) -> None:
        pass


def type_of_out(out: Values | None) -> FloatType | None:
    if not isinstance(out, np.ndarray):
        return None
    return "f16" if out.dtype == _F16 else "f32"


def checked_request(item: object) -> BaseRequest:
    if not isinstance(item, BaseRequest):
        raise InvalidArgumentError(
            f"stream_gemv takes Request(weight_id, x, ...), not {type(item).__name__}"
        )
    return item


@functools.lru_cache(4096)
def _serialize_scalars(
    weight_id: str, x_type: int, count: int, c_type: str, top_k: int, version: str
) -> bytes:
    message = MESSAGES["GemvRequest"](
        weight_id=weight_id,
        x_type=x_type,
        count=count,
        c_type=FLOAT_TYPES[c_type],
        top_k=top_k,
        weight_version=version,
    )
    return bytes(message.SerializeToString())


# The wire's x_type, and each array with its field's number. All are C-contiguous.
_Vectors = tuple[int, list[tuple[int, "NDArray[Any]"]]]


def float_arrays(x: ArrayLike, field: int = X) -> _Vectors:
    array, x_type = as_floats("x", x)
    if not array.ndim or not array.shape[-1]:
        raise InvalidArgumentError(f"x has shape {array.shape}; it must be [..., K], with K over 0")
    if x_type == "f32" and array.dtype != _F32:
        array = to_float32(array, x_type)
    dtype = "<i2" if x_type == "bf16" else _F16 if x_type == "f16" else _F32
    return FLOAT_TYPES[x_type], [(field, np.ascontiguousarray(array, dtype))]


def _nvfp4_arrays(b: ArrayLike, sfb: ArrayLike) -> _Vectors:
    codes, scales = as_nvfp4(("b", "sfb"), b, sfb, may_be_empty=True)
    return 0, [(B, np.ascontiguousarray(codes)), (SFB, np.ascontiguousarray(scales))]
