"""The client of gemvd, which keeps NVFP4 matrices on a GPU and multiplies them by vectors.

with gemvd_client.Client("127.0.0.1:50051") as client:
    client.upload("w", matrix)
    c = client.gemv("w", x)
"""

from ._async_client import AsyncClient
from ._client import Client
from ._errors import (
    AlreadyExistsError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    GemvdError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
)
from ._feed_forward import Block, FeedForwardRequest
from ._index import Index
from ._layouts import reference_vectors, reference_weight, unblock_scales
from ._masks import RowMask
from ._nvfp4 import Nvfp4, dequantize, quantize
from ._request import Request, TopK
from ._rows import Rows
from ._weights import ServerInfo, Shape, WeightInfo

__version__ = "0.2.0"

__all__ = [
    "AlreadyExistsError",
    "AsyncClient",
    "Block",
    "Client",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "FeedForwardRequest",
    "GemvdError",
    "Index",
    "InvalidArgumentError",
    "NotFoundError",
    "Nvfp4",
    "PermissionDeniedError",
    "Request",
    "ResourceExhaustedError",
    "RowMask",
    "Rows",
    "ServerInfo",
    "Shape",
    "TopK",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "WeightInfo",
    "dequantize",
    "quantize",
    "reference_vectors",
    "reference_weight",
    "unblock_scales",
]
