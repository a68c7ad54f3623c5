"""The client's end of a same-host channel; docs/shared-memory.md has the protocol.

Python has no atomics. This relies on x86-64, which keeps loads in order and stores in order, and on
the release of a lock to keep a store ahead of a later load.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import select
import socket
import threading
import time
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _layout as layout
from ._errors import GemvdError, deadline_error, error_for_number
from ._layout import CLIENT_ASLEEP, COMPLETIONS_POSTED, REQUESTS_POSTED, SERVER_ASLEEP
from ._masks import KeptBits
from ._region import MaskCopies, Region, aligned, when_collected
from ._request import BaseRequest, Result

_WORD = (1 << 32) - 1
_UNAVAILABLE = 14
# A width that is forgotten costs one more exchange.
_MAX_WIDTHS = 1 << 16
# How long a cancelled call waits for the server to stop writing to the caller's `out`.
_CANCEL_SECONDS = 1.0
# Longer than another thread holds the lock to copy a request.
_LOCK_SECONDS = 0.02


class Call:
    """A request in flight. End it with `result`, `result_async` or `cancel`."""

    __slots__ = (
        *("_channel", "_request", "_id", "_block", "_text", "_values", "_rows", "_in_place"),
        *("_arrays", "_done", "_abandoned", "_waiter"),
    )
    _id: int
    _block: tuple[int, int] | None
    _text: int
    _values: int
    _rows: int
    _in_place: bool

    def __init__(self, channel: Channel, request: BaseRequest, arrays: object) -> None:
        self._channel = channel
        # These also keep the arrays that the server uses in place from being freed.
        self._request, self._arrays = request, arrays
        # Its completion, or why it will have none.
        self._done: tuple[int, ...] | GemvdError | None = None
        self._abandoned = False
        self._waiter: asyncio.Future[None] | None = None

    def result(self, deadline: float) -> Result | None:
        """None if the results needed more room. The channel has learnt how much, so try again."""
        try:
            self._channel.wait(self, deadline)
            return self._outcome()
        finally:
            self.cancel()

    async def result_async(self, deadline: float) -> Result | None:
        try:
            await self._channel.wait_async(self, deadline)
            return self._outcome()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Gives up the call, if it has not completed, and its memory."""
        if self._done is None:
            if self._channel.abandon(self) and self._in_place:
                self._channel.wait(self, time.monotonic() + _CANCEL_SECONDS)
        elif not self._abandoned:
            self._free()

    def _free(self) -> None:
        block, self._block = self._block, None
        if block:
            self._channel.region.free(*block)

    def _outcome(self) -> Result | None:
        done, request, channel = self._done, self._request, self._channel
        if not isinstance(done, tuple):
            raise done or deadline_error()
        _, code, _, width, text_size = done
        memory = channel.region.memory
        if code == layout.NEEDS_ROOM:
            request._check_width(width)
            if len(channel.widths) == _MAX_WIDTHS:
                channel.widths.clear()
            channel.widths[request._weight_id] = width
            return None
        text = memory[self._text : self._text + text_size].decode(errors="replace")
        if code == _UNAVAILABLE:
            text = f"{channel.address} is unavailable: {text}"
        if code:
            raise error_for_number(code, text)
        if self._in_place:
            request._check_width(width)
            return request._out
        rows = None
        if request._top_k:
            rows = np.frombuffer(memory, np.uint32, request._count * width, self._rows)
        return request._result(memory, self._values, width, rows, text)


class Channel:
    """Either threads share it, of which one at a time watches the ring, or one event loop does."""

    def __init__(self, connection: socket.socket, region: Region, address: str) -> None:
        self.address = address
        self.region = region
        self.is_open = True
        # Each weight's M, as far as results have shown it.
        self.widths: dict[str, int] = {}
        self._socket = connection
        # Closing it any sooner could hand its number to another file while a thread polls it.
        when_collected(self, connection.close)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._words = memoryview(region.memory)[: layout.REQUESTS].cast("I")
        self._lock = threading.Lock()
        self._watch_ended = threading.Condition(self._lock)
        self._watcher: Call | None = None
        self._followers = 0
        self._waiting_tasks = 0
        self._calls: dict[int, Call] = {}
        self._masks = MaskCopies(region)
        self._last_id = 0
        self._read = 0
        _CHANNELS.add(self)

    def new_bytes(self, size: int) -> NDArray[np.uint8] | None:
        with self._lock:
            return self.region.new_bytes(size, self._allocate)

    def submit(self, request: BaseRequest, deadline: float) -> Call | None:
        """None if the channel is closed, or has no room for the request now.

        Its block holds: | message | table of arrays | text | each array | values | rows |
        """
        timeout_ns = 0 if deadline == math.inf else int((deadline - time.monotonic()) * 1e9) or -1
        if timeout_ns < 0:
            raise deadline_error()
        region, message, arrays = self.region, request._head, request._arrays
        memory = region.memory
        if request._top_k:
            arrays = [(field, self._kept_copy(array)) for field, array in arrays]
        places = [region.offset_of(array) for _, array in arrays]
        values = request._count * (request._top_k or self.widths.get(request._weight_id, 0))
        rows_size = 4 * values if request._top_k else 0
        out = request._out
        out_place = region.offset_of(out) if request._c_type != "bf16" else 0
        values_size = out.nbytes if out is not None and out_place else values * request._value_size

        table_size = len(arrays) * layout.ARRAY.size
        size = text = aligned(len(message) + table_size)
        size += layout.TEXT_BYTES + aligned(rows_size) + (0 if out_place else aligned(values_size))
        for place, (_, array) in zip(places, arrays):
            size += 0 if place else aligned(array.nbytes)

        call = Call(self, request, arrays)
        with self._lock:
            if self._calls:
                self._read_completions()
            if len(self._calls) == layout.MAX_IN_FLIGHT or len(message) > layout.MAX_MESSAGE_BYTES:
                return None
            if not (self.is_open and (block := self._allocate(size))):
                return None
            table = entry = block + len(message)
            memory[block:table] = message
            text += block
            free = text + layout.TEXT_BYTES
            for place, (field, array) in zip(places, arrays):
                if not place:
                    place, free = free, free + aligned(array.nbytes)
                    memory[place : place + array.nbytes] = array.data
                layout.ARRAY.pack_into(memory, entry, field, place, array.nbytes)
                entry += layout.ARRAY.size
            call._block, call._text, call._in_place = (block, size), text, out_place != 0
            call._values = out_place or free
            call._rows = rows_size and free + aligned(values_size)
            call._id = self._last_id = self._last_id + 1 & _WORD
            self._calls[call._id] = call
            self._post(
                *(call._id, request._kind, timeout_ns, block, len(message), table, table_size),
                *(call._values, values_size, call._rows, rows_size, text, layout.TEXT_BYTES),
            )
        if self._words[SERVER_ASLEEP] and not self._wake_server():
            return None
        return call

    def abandon(self, call: Call) -> bool:
        """Leaves the call's block for its completion to free. True if the server was told."""
        told_before, call._abandoned = call._abandoned, True
        # The garbage collector may close a stream on the very thread that holds the lock.
        if told_before or not self._lock.acquire(timeout=_LOCK_SECONDS):
            return False
        try:
            if call._done is None:
                self._post(call._id, layout.CANCEL, *[0] * 11)
            else:
                call._free()
        finally:
            self._lock.release()
        self._wake_server()
        return True

    def wait(self, call: Call, deadline: float) -> None:
        """Until the call is done, or the deadline."""
        try:
            while call._done is None:
                with self._lock:
                    if self._watcher is None:
                        self._watcher, seen = call, self._read
                    elif call._done is None:
                        self._follow(deadline)
                if self._watcher is call:
                    if call._done is None:
                        self._watch_ring(seen, deadline)
                    self._end_watch()
                if deadline != math.inf and time.monotonic() >= deadline:
                    return
        finally:
            if self._watcher is call:
                self._end_watch()
            if self._waiting_tasks:
                self._ask_to_be_woken()

    async def wait_async(self, call: Call, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        call._waiter = waiter = loop.create_future()
        self._ask_to_be_woken()
        if call._done is not None:
            return
        timer = None
        if deadline != math.inf:
            timer = loop.call_later(deadline - time.monotonic(), _wake, waiter)
        if not self._waiting_tasks:
            loop.add_reader(self._socket.fileno(), self._on_readable)
        self._waiting_tasks += 1
        try:
            await waiter
        finally:
            self._waiting_tasks -= 1
            if not self._waiting_tasks:
                loop.remove_reader(self._socket.fileno())
            if timer:
                timer.cancel()

    def close(self, code: int, message: str) -> None:
        """Ends every call that has not completed with this error."""
        with self._lock:
            self._read_completions()
            self.is_open = False
            for call in list(self._calls.values()):
                self._finish(call._id, error_for_number(code, message))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _allocate(self, size: int) -> int:
        """As the region does, but the copies of masks make way."""
        if offset := self.region.allocate(size):
            return offset
        self._masks.clear()
        return self.region.allocate(size)

    def _kept_copy(self, array: NDArray[Any]) -> NDArray[Any]:
        if not isinstance(array, KeptBits):
            return array
        with self._lock:
            return self._masks.copy_of(array) if self.is_open else array

    def _post(self, *entry: int) -> None:
        posted = self._words[REQUESTS_POSTED]
        place = layout.REQUESTS + posted % layout.REQUEST_ENTRIES * layout.REQUEST.size
        layout.REQUEST.pack_into(self.region.memory, place, *entry)
        self._words[REQUESTS_POSTED] = posted + 1 & _WORD

    def _wake_server(self) -> bool:
        """False if it has left. The flag is the server's to clear, so Ctrl-C can lose no byte."""
        try:
            self._socket.send(b"\0", socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            self._on_hang_up()
        return self.is_open

    def _follow(self, deadline: float) -> None:
        self._followers += 1
        try:
            self._watch_ended.wait(None if deadline == math.inf else deadline - time.monotonic())
        finally:
            self._followers -= 1

    def _watch_ring(self, seen: int, deadline: float) -> None:
        words, poll = self._words, self._poller.poll
        until = min(deadline, time.monotonic() + words[layout.SPIN_US] * 1e-6)
        while words[COMPLETIONS_POSTED] == seen:
            # Polling lets other threads have the GIL, and yielding lets the server have this core.
            if time.monotonic() >= until or poll(0):
                break
            os.sched_yield()
        else:
            return
        with self._lock:
            words[CLIENT_ASLEEP] = 1
        seconds = min(max(deadline - time.monotonic(), 0), 3600)
        if words[COMPLETIONS_POSTED] == seen and poll(seconds * 1e3):
            self._receive()
        words[CLIENT_ASLEEP] = 0

    def _end_watch(self) -> None:
        with self._lock:
            self._read_completions()
            if self._followers:
                self._watch_ended.notify_all()
            self._watcher = None

    def _on_readable(self) -> None:
        self._receive()
        self._ask_to_be_woken()

    def _ask_to_be_woken(self) -> None:
        with self._lock:
            self._words[CLIENT_ASLEEP] = 1
        with self._lock:
            self._read_completions()

    def _receive(self) -> None:
        try:
            if not self._socket.recv(4096):
                self._on_hang_up()
        except BlockingIOError:
            pass
        except OSError:
            self._on_hang_up()

    def _on_hang_up(self) -> None:
        self.close(_UNAVAILABLE, f"{self.address} is unavailable: it closed the channel")

    def _read_completions(self) -> None:
        while self.is_open and self._read != self._words[COMPLETIONS_POSTED]:
            place = layout.COMPLETIONS + self._read % layout.MAX_IN_FLIGHT * layout.COMPLETION.size
            completion = layout.COMPLETION.unpack_from(self.region.memory, place)
            self._finish(completion[0], completion)
            self._read = self._read + 1 & _WORD

    def _finish(self, call_id: int, done: Any) -> None:
        call = self._calls.pop(call_id, None)
        if call is None:
            return
        call._done = done
        if call._abandoned:
            call._free()
        if call._waiter:
            _wake(call._waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


_CHANNELS: weakref.WeakSet[Channel] = weakref.WeakSet()


def _leave_channels_to_parent() -> None:
    """Two processes on one ring would get each other's results."""
    for channel in _CHANNELS:
        channel.is_open = False
        channel._socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_channels_to_parent)
