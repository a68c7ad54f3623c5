"""The asyncio client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any, cast, overload

import grpc
from numpy.typing import DTypeLike, NDArray

from . import _async_products
from ._arrays import ArrayLike
from ._client import Client
from ._connection import DEFAULT_ADDRESS, Attempts, ClientOptions
from ._errors import closed_error
from ._feed_forward import Blocks, BorrowedFeedForward, FeedForwardOptions
from ._request import BaseRequest, BorrowedRequest, RequestOptions, Result, TopK, Values
from ._rows import Rows, UpdateOptions
from ._weights import ServerInfo, UploadOptions, WeightInfo
from ._wire import methods_on

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncClient:
    """Client for asyncio, with the same arguments and methods. It belongs to one event loop.

    `gemv`, `feed_forward` and `stream_gemv` run on the loop. The rest run in a thread, because
    quantizing would stall the loop, and grpc.aio can lose the reason why an upload was refused.
    Cancelling one of those does not stop it; `close` does.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Unpack[ClientOptions]) -> None:
        self._blocking = Client(address, **options)
        self._settings = self._blocking._settings
        self._transport = self._blocking._transport
        self._channel: Any = None

    def _method(self, name: str) -> Any:
        if self._transport.closed:
            raise closed_error()
        # A channel binds to the loop that is current when it opens, so that waits for a call.
        if self._channel is None:
            self._channel = self._settings.open_channel(grpc.aio)
            self._methods = methods_on(self._channel)
        return self._methods[name]

    async def close(self) -> None:
        self._blocking.close()
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def get_transport(self, *, timeout: float | None = None) -> str:
        return await asyncio.to_thread(self._blocking.get_transport, timeout=timeout)

    async def empty(self, shape: int | Iterable[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        return await asyncio.to_thread(self._blocking.empty, shape, dtype)

    @overload
    async def gemv(
        self,
        weight_id: str,
        x: ArrayLike = ...,
        *,
        top_k: None = ...,
        timeout: float | None = ...,
        **options: Unpack[RequestOptions],
    ) -> Values: ...

    @overload
    async def gemv(
        self,
        weight_id: str,
        x: ArrayLike = ...,
        *,
        top_k: int,
        timeout: float | None = ...,
        **options: Unpack[RequestOptions],
    ) -> TopK: ...

    async def gemv(
        self,
        weight_id: str,
        x: ArrayLike = None,
        *,
        top_k: int | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Result:
        return await self._compute(BorrowedRequest(weight_id, x, top_k=top_k, **options), timeout)

    async def feed_forward(
        self,
        blocks: Blocks,
        x: ArrayLike,
        *,
        timeout: float | None = None,
        **options: Unpack[FeedForwardOptions],
    ) -> Values:
        request = BorrowedFeedForward(blocks, x, **options)
        return cast("Values", await self._compute(request, timeout))

    async def _compute(self, request: BaseRequest, timeout: float | None) -> Result:
        # Other tasks run before the arrays are read, and may change any that are not meant for use
        # in place.
        channel = self._transport.current
        if not (channel and channel.region.offset_of(request._arrays[0][1])):
            BaseRequest._keep_arrays(request)
        return await _async_products.product(self, request, Attempts(self._settings, timeout))

    def stream_gemv(
        self,
        requests: Iterable[BaseRequest] | AsyncIterable[BaseRequest],
        *,
        window: int = 64,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Any, None]:
        return _async_products.stream(self, requests, window, return_exceptions)

    async def upload(
        self,
        weight_id: str,
        matrix: ArrayLike,
        *,
        tensor_scale: float | None = None,
        search_scales: bool = False,
        timeout: float | None = None,
        **options: Unpack[UploadOptions],
    ) -> WeightInfo:
        return await asyncio.to_thread(
            self._blocking.upload,
            weight_id,
            matrix,
            tensor_scale=tensor_scale,
            search_scales=search_scales,
            timeout=timeout,
            **options,
        )

    async def upload_nvfp4(
        self,
        weight_id: str,
        a: ArrayLike,
        sfa: ArrayLike,
        tensor_scales: ArrayLike = None,
        *,
        timeout: float | None = None,
        **options: Unpack[UploadOptions],
    ) -> WeightInfo:
        arguments = (weight_id, a, sfa, tensor_scales)
        return await asyncio.to_thread(
            self._blocking.upload_nvfp4, *arguments, timeout=timeout, **options
        )

    async def update_rows(
        self,
        weight_id: str,
        matrix: ArrayLike = None,
        *,
        search_scales: bool = False,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> WeightInfo:
        return await asyncio.to_thread(
            self._blocking.update_rows,
            weight_id,
            matrix,
            search_scales=search_scales,
            timeout=timeout,
            **options,
        )

    async def update_rows_nvfp4(
        self,
        weight_id: str,
        a: ArrayLike = None,
        sfa: ArrayLike = None,
        tensor_scale: ArrayLike = None,
        *,
        timeout: float | None = None,
        **options: Unpack[UpdateOptions],
    ) -> WeightInfo:
        arguments = (weight_id, a, sfa, tensor_scale)
        return await asyncio.to_thread(
            self._blocking.update_rows_nvfp4, *arguments, timeout=timeout, **options
        )

    async def read_rows(
        self,
        weight_id: str,
        first_row: int = 0,
        count: int | None = None,
        *,
        matrix_index: int = 0,
        weight_version: str = "",
        timeout: float | None = None,
    ) -> Rows:
        return await asyncio.to_thread(
            self._blocking.read_rows,
            weight_id,
            first_row,
            count,
            matrix_index=matrix_index,
            weight_version=weight_version,
            timeout=timeout,
        )

    async def get_weight(self, weight_id: str, *, timeout: float | None = None) -> WeightInfo:
        return await asyncio.to_thread(self._blocking.get_weight, weight_id, timeout=timeout)

    async def list_weights(
        self, prefix: str = "", *, timeout: float | None = None
    ) -> list[WeightInfo]:
        return await asyncio.to_thread(self._blocking.list_weights, prefix, timeout=timeout)

    async def delete_weight(self, weight_id: str, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self._blocking.delete_weight, weight_id, timeout=timeout)

    async def get_server_info(self, *, timeout: float | None = None) -> ServerInfo:
        return await asyncio.to_thread(self._blocking.get_server_info, timeout=timeout)
