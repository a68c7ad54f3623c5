"""What the blocking and the asyncio client share: channel settings, headers, errors and backoff.

The settings are those of the C++ client, whose connection.cc gives the reason for each.
"""

from __future__ import annotations

import math
import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict, Union

import grpc

from ._errors import GemvdError, InvalidArgumentError, UnavailableError, error_for
from ._layout import MAX_REGION_BYTES, MIN_REGION_BYTES
from ._wire import MAX_MESSAGE_BYTES

DEFAULT_ADDRESS = "127.0.0.1:50051"

FilePath = Union[str, "os.PathLike[str]"]
TransportKind = Literal["auto", "shm", "grpc"]

CANNOT_CONNECT = "cannot connect to"

# What grpcio says to the calls of a channel that is being closed.
_CLOSED_BY_US = "Channel closed!"

# Seconds that mean no limit. Not far beyond, gRPC's deadline overflows and has passed at once.
_FOREVER = 1e9


class ClientOptions(TypedDict, total=False):
    """The keywords of Client and AsyncClient, which Client describes."""

    token: str | None
    tls: bool
    tls_ca: FilePath | None
    tls_cert: FilePath | None
    tls_key: FilePath | None
    tls_server_name: str | None
    timeout: float | None
    max_attempts: int
    retry_backoff: float
    transport: TransportKind
    shm_bytes: int


@dataclass(frozen=True)
class Settings:
    address: str
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    tls_ca: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    tls_server_name: str | None = None
    timeout: float | None = None
    max_attempts: int = 5
    retry_backoff: float = 0.1
    transport: TransportKind = "auto"
    shm_bytes: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.address, str) and self.address):
            raise InvalidArgumentError(f'the address is {self.address!r}, not "HOST:PORT"')
        token = (self.token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError("the token holds a character that is not printable ASCII")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgumentError("tls_cert and tls_key must be given together")
        if self.max_attempts < 1 or self.retry_backoff <= 0:
            raise InvalidArgumentError("max_attempts and retry_backoff must be positive")
        if self.transport not in ("auto", "shm", "grpc"):
            raise InvalidArgumentError(
                f'transport is {self.transport!r}; it must be "auto", "shm" or "grpc"'
            )
        size = self.shm_bytes
        if not (
            isinstance(size, int) and (not size or MIN_REGION_BYTES <= size <= MAX_REGION_BYTES)
        ):
            raise InvalidArgumentError(
                f"shm_bytes is {size!r}; it must be 0, or a whole number from 1 MiB to 2 GiB"
            )

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_cert or self.tls_server_name)

    def open_channel(self, api: Any) -> Any:
        """`api` is the module grpc or grpc.aio."""
        options = list(self._channel_options().items())
        if not self.uses_tls:
            return api.insecure_channel(self.address, options)
        credentials = grpc.ssl_channel_credentials(
            _read_pem("tls_ca", self.tls_ca, "CERTIFICATE"),
            _read_pem("tls_key", self.tls_key, "PRIVATE KEY"),
            _read_pem("tls_cert", self.tls_cert, "CERTIFICATE"),
        )
        return api.secure_channel(self.address, credentials, options)

    def _channel_options(self) -> dict[str, int | str]:
        options: dict[str, int | str] = {
            "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
            "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
            "grpc.lb_policy_name": "round_robin",
            "grpc.use_local_subchannel_pool": 1,
            "grpc.service_config_disable_resolution": 1,
            "grpc.keepalive_time_ms": 30_000,
            "grpc.keepalive_timeout_ms": 20_000,
            "grpc.http2.max_pings_without_data": 0,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1_000,
            "grpc.min_reconnect_backoff_ms": 5_000,
            "grpc.dns_min_time_between_resolutions_ms": 1_000,
            "grpc.enable_retries": int(self.max_attempts > 1),
        }
        if self.tls_server_name:
            options["grpc.ssl_target_name_override"] = self.tls_server_name
        return options

    def headers(self, weight_id: str = "") -> tuple[tuple[str, str], ...]:
        headers = [("authorization", f"Bearer {self.token.strip()}")] if self.token else []
        # For proxies that route by weight. An id that is no legal header is the server's to name.
        if 0 < len(weight_id) <= 200 and " " not in weight_id:
            headers.append(("gemv-weight-id", weight_id))
        return tuple(headers)

    def error_of(self, failure: Any) -> GemvdError:
        """Ours for a grpc.RpcError. It names the address if the network may be the cause."""
        code, message = failure.code(), failure.details() or ""
        # This is how gRPC refuses a call that crosses a stopping server's GOAWAY.
        if code == grpc.StatusCode.CANCELLED and message != _CLOSED_BY_US:
            return UnavailableError(f"{self.address} cancelled the call: {message}")
        if code != grpc.StatusCode.UNAVAILABLE:
            return error_for(code, message)
        if "last error:" not in message:
            return UnavailableError(f"{self.address} is unavailable: {message}")
        return UnavailableError(
            f"{CANNOT_CONNECT} {self.address}; is gemvd running there, "
            f"{'with' if self.uses_tls else 'without'} TLS? ({message})"
        )

    def backoff(self, error: GemvdError, attempts: int) -> float | None:
        """Seconds until the next try after `attempts` have ended in `error`, if there is one."""
        if not isinstance(error, UnavailableError) or attempts >= self.max_attempts:
            return None
        # The module's generator is left alone, as the application may have seeded it.
        jitter = random.SystemRandom().uniform(0.8, 1.2)
        return self.retry_backoff * 2.0 ** min(attempts - 1, 5) * jitter


class Attempts:
    """The tries of one call, within its timeout."""

    def __init__(self, settings: Settings, timeout: float | None) -> None:
        limit = settings.timeout if timeout is None else timeout
        self._settings = settings
        self.deadline = math.inf if limit is None or limit >= _FOREVER else time.monotonic() + limit
        self._failures = 0

    def fork(self) -> Attempts:
        """For a part of the call, whose failures count apart from the other parts'."""
        part = Attempts(self._settings, math.inf)
        part.deadline, part._failures = self.deadline, self._failures
        return part

    def timeout(self) -> float:
        return self.deadline - time.monotonic()

    def seconds_left(self) -> float | None:
        """The timeout, as gRPC takes it."""
        return None if self.deadline == math.inf else self.timeout()

    def backoff_or_raise(self, error: GemvdError) -> float:
        self._failures += 1
        backoff, left = self._settings.backoff(error, self._failures), self.seconds_left()
        if backoff is None or (left is not None and backoff >= left):
            raise error from None
        return backoff


def _read_pem(option: str, path: FilePath | None, kind: str) -> bytes | None:
    """gRPC would report a wrong file only as a failure to connect."""
    if not path:
        return None
    if not isinstance(path, (str, os.PathLike)) or "-----" in str(path):
        raise InvalidArgumentError(f"{option} must be the path of a file, not its content")
    pem = Path(path).read_bytes()
    if f"{kind}-----".encode() not in pem:
        raise InvalidArgumentError(f"{option} {os.fspath(path)!r} holds no {kind} in PEM form")
    return pem
