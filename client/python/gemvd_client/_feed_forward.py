"""Tokens through feed-forward blocks: from arrays to a FeedForwardRequest."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Union

import numpy as np
from numpy.typing import NDArray

from ._arrays import ArrayLike, as_array, as_floats, to_float32
from ._errors import InvalidArgumentError
from ._layout import FEED_FORWARD
from ._request import BaseRequest, FloatType, Result, Values, float_arrays, type_of_out
from ._wire import FLOAT_TYPES, MESSAGES, checked_text, field_start

Gating = Literal["none", "separate", "halves", "interleaved"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu_squared", "clamped_swiglu"]

# In the order of the contract's enums, which start at 1.
_GATINGS = ("none", "separate", "halves", "interleaved")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu_squared", "clamped_swiglu")
_TYPE_NAMES: dict[int, FloatType] = {1: "f16", 2: "bf16", 3: "f32"}

# The field numbers of FeedForwardRequest and of its Block.
_BLOCKS, _X, _INDICES, _WEIGHTS = 1, 2, 8, 9

# Each expert's number as a sint32, padded to two bytes as Protobuf allows. The last is -1's.
_MAX_EXPERTS = 4096
_ZIGZAG = np.append(2 * np.arange(_MAX_EXPERTS), 1)
_ENCODED_INDEX = (_ZIGZAG & 0x7F | 0x80 | _ZIGZAG >> 7 << 8).astype("<u2")


class Block:
    """A dense feed-forward block or a set of experts, by the ids of its weights. It never changes.

    Args:
        gating: Where the gate is: "none"; "separate", in the weight `gate_id`; or in the up weight,
            as its first half ("halves") or its even rows ("interleaved").
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu_squared", or "clamped_swiglu", which
            needs `alpha` and `limit`.
        weight_the_input: As in Llama 4, a routing's weights multiply x, not the expert's result.
    """

    __slots__ = ("_head", "_ids", "_indices", "_weights")

    def __init__(
        self,
        up_id: str,
        down_id: str,
        *,
        gating: Gating,
        activation: Activation,
        gate_id: str = "",
        alpha: float = 0.0,
        limit: float = 0.0,
        weight_the_input: bool = False,
    ) -> None:
        message = MESSAGES["FeedForwardRequest"]().blocks.add(
            gate_id=checked_text("gate_id", gate_id),
            up_id=checked_text("up_id", up_id),
            down_id=checked_text("down_id", down_id),
            gating=_number_of("gating", gating, _GATINGS),
            activation=_number_of("activation", activation, _ACTIVATIONS),
            alpha=alpha,
            limit=limit,
            weight_the_input=weight_the_input,
        )
        self._head: bytes = message.SerializeToString()
        self._ids = (down_id, up_id, gate_id) if gate_id else (down_id, up_id)
        # The indices are encoded.
        self._indices: NDArray[Any] | None = None
        self._weights: NDArray[Any] | None = None

    def routed(self, expert_indices: ArrayLike, expert_weights: ArrayLike = None) -> Block:
        """This block with a copy of a routing.

        Args:
            expert_indices: For tokens [..., H], their experts, [..., k]. -1 leaves a slot empty.
                None is for a dense block.
            expert_weights: A multiplier for each slot. By default 1.
        """
        indices = None if expert_indices is None else _encoded_indices(expert_indices)
        weights = None
        if expert_weights is not None:
            weights = to_float32(*as_floats("expert_weights", expert_weights)).astype("<f4")
            if indices is not None and weights.shape != indices.shape:
                raise InvalidArgumentError(
                    f"expert_weights has shape {weights.shape}; expert_indices has {indices.shape}"
                )
        return self._with(indices, weights)

    def _with(self, indices: NDArray[Any] | None, weights: NDArray[Any] | None) -> Block:
        block = Block.__new__(Block)
        block._head, block._ids = self._head, self._ids
        block._indices, block._weights = indices, weights
        return block

    def _check_routing(self, batch_shape: tuple[int, ...]) -> None:
        if self._indices is not None:
            name, shape = "expert_indices", self._indices.shape
            fits = shape[:-1] == batch_shape and shape[-1:] > (0,)
        elif self._weights is not None:
            name, shape = "expert_weights", self._weights.shape
            fits = shape in (batch_shape, (*batch_shape, 1))
        else:
            return
        if not fits:
            raise InvalidArgumentError(
                f"{name} has shape {shape}; the tokens need {batch_shape} + (slots,)"
            )

    def _of_tokens(self, count: int, tokens: slice) -> Block:
        indices, weights = (
            None if array is None else array.reshape(count, -1)[tokens]
            for array in (self._indices, self._weights)
        )
        return self._with(indices, weights)

    def _serialize(self) -> bytes:
        data = self._head
        if self._indices is not None:
            data += field_start(_INDICES, self._indices.nbytes) + self._indices.tobytes()
        if self._weights is not None:
            data += field_start(_WEIGHTS, self._weights.nbytes) + self._weights.tobytes()
        return field_start(_BLOCKS, len(data)) + data


Blocks = Union[Block, Sequence[Block]]


class FeedForwardOptions(TypedDict, total=False):
    """The keywords of FeedForwardRequest."""

    y_type: FloatType | None
    weight_versions: Mapping[str, str] | None
    out: Values | None


class FeedForwardRequest(BaseRequest):
    """The arguments of one `feed_forward`, for `stream_gemv`. It copies the arrays.

    Args:
        blocks: One Block, or up to four whose results are added.
        x: Float tokens, [H] or [..., H]. The result is [..., W], where W is the down weights' M.
        y_type: What results are rounded to: by default the type of `out`, or of `x`. NumPy has no
            bfloat16, so those come as float32.
        weight_versions: By weight id. Raises FailedPreconditionError rather than use another.
        out: A C-contiguous array of the result's shape, which is filled and returned.
    """

    _method, _stream_field, _kind = "FeedForward", 3, FEED_FORWARD

    def __init__(
        self,
        blocks: Blocks,
        x: ArrayLike,
        *,
        y_type: FloatType | None = None,
        weight_versions: Mapping[str, str] | None = None,
        out: Values | None = None,
    ) -> None:
        self._blocks = _checked_blocks(blocks)
        self._x_type, self._arrays = float_arrays(x, _X)
        self._set_result_type("y_type", y_type, type_of_out(out) or _TYPE_NAMES[self._x_type])
        self._shape = self._arrays[0][1].shape
        self._batch_shape = self._shape[:-1]
        self._count = math.prod(self._batch_shape)
        self._weight_ids = ()
        for block in self._blocks:
            block._check_routing(self._batch_shape)
            self._weight_ids += block._ids
        self._weight_id = self._weight_ids[0]
        self._versions = _checked_versions(weight_versions, self._weight_ids)
        self._out = None if out is None else self._checked_out(out)
        self._head = self._serialize_head()
        self._keep_arrays()

    def _part(self, tokens: slice, versions: dict[str, str], out: Values) -> FeedForwardRequest:
        part = self._shallow_copy()
        x = self._arrays[0][1].reshape(self._count, -1)[tokens]
        part._arrays, part._count, part._batch_shape = [(_X, x)], len(x), (len(x),)
        part._blocks = [block._of_tokens(self._count, tokens) for block in self._blocks]
        part._versions, part._out = tuple(versions.items()), out
        part._head = part._serialize_head()
        return part

    def _serialize_head(self) -> bytes:
        head = _serialize_scalars(self._x_type, self._count, self._c_type, self._versions)
        for block in self._blocks:
            head += block._serialize()
        return head

    def _result_of(self, response: Any, c: memoryview | None = None) -> Result:
        return self._result(c or response.y, 0, response.width, None, "")


class BorrowedFeedForward(FeedForwardRequest):
    """For a call that ends before its caller can change the arrays."""

    def _keep_arrays(self) -> None:
        pass


def _number_of(name: str, value: str, values: tuple[str, ...]) -> int:
    if value not in values:
        raise InvalidArgumentError(f"{name} is {value!r}; it must be one of {', '.join(values)}")
    return values.index(value) + 1


def _encoded_indices(values: ArrayLike) -> NDArray[Any]:
    indices, kind = as_array("expert_indices", values)
    if not indices.size:
        return np.empty(indices.shape, "<u2")
    if not kind.startswith(("int", "uint", "long")):
        raise InvalidArgumentError(f"expert_indices must hold integers, not {kind}")
    # For one token, Python is quicker at this than NumPy.
    few = indices.ravel().tolist() if indices.size <= 32 else None
    least, most = (min(few), max(few)) if few else (indices.min(), indices.max())
    if least < -1 or most >= _MAX_EXPERTS:
        raise InvalidArgumentError(
            f"expert_indices runs from {least} to {most}; it takes 0 to L - 1, and -1 for none"
        )
    encoded: NDArray[Any] = _ENCODED_INDEX[indices]
    return encoded


def _checked_blocks(blocks: Blocks) -> Sequence[Block]:
    if isinstance(blocks, Block):
        return (blocks,)
    if not (isinstance(blocks, Sequence) and blocks and all(isinstance(b, Block) for b in blocks)):
        raise InvalidArgumentError("blocks must be a Block, or a list of 1 to 4")
    return tuple(blocks)


_Versions = tuple[tuple[str, str], ...]


def _checked_versions(versions: Mapping[str, str] | None, ids: Sequence[str]) -> _Versions:
    if not versions:
        return ()
    if not isinstance(versions, Mapping):
        raise InvalidArgumentError("weight_versions must be a dict from weight ids to versions")
    for weight_id, version in versions.items():
        checked_text("a value of weight_versions", version)
        if weight_id not in ids:
            raise InvalidArgumentError(f"weight_versions has {weight_id!r}, which no block names")
    return tuple(versions.items())


@functools.lru_cache(4096)
def _serialize_scalars(x_type: int, count: int, y_type: str, versions: _Versions) -> bytes:
    message = MESSAGES["FeedForwardRequest"](
        x_type=x_type, count=count, y_type=FLOAT_TYPES[y_type], weight_versions=dict(versions)
    )
    return bytes(message.SerializeToString())
