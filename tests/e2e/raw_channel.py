"""The same-host channel as docs/shared-memory.md describes it, independent of our own clients."""

import mmap
import os
import select
import socket
import struct

import grpc
import numpy as np
from processes import PATIENCE_SECONDS
from wire import F32, gemv_request, pb

POSTED, COMPLETED, CLIENT_ASLEEP, SPIN_US = 0, 256, 384, 512
REQUESTS, COMPLETIONS, HEAP = 4096, 132 << 10, 148 << 10
CANCEL, GEMV = 1, 2
NEEDS_ROOM = 1 << 16
CODES = {code.value[0]: code for code in grpc.StatusCode}
EXTENTS = ("message", "arrays", "values", "rows", "text")


class Refused(grpc.RpcError):
    def __init__(self, number, text):
        super().__init__(number, text)

    def code(self):
        return CODES[self.args[0]]

    def details(self):
        return self.args[1]


def offer_of(stub, region_bytes=1 << 20, **options):
    return stub.OpenChannel(pb.OpenChannelRequest(protocol=1, region_bytes=region_bytes), **options)


def dial(offer):
    connection = socket.socket(socket.AF_UNIX)
    # With a timeout, this would fail on a full backlog rather than wait.
    connection.connect(f"\0{offer.socket_name}")
    connection.settimeout(PATIENCE_SECONDS)
    return connection


class RawChannel:
    """Raises Refused for a greeting with an error, and ConnectionError for none."""

    def __init__(self, offer):
        self.socket = dial(offer)
        try:
            self.socket.send(offer.ticket)
            greeting, files, _, _ = socket.recv_fds(self.socket, 512, 1)
            if not greeting:
                raise ConnectionResetError
            receipt, code, text = struct.unpack("16sI492s", greeting)
            assert receipt == offer.receipt and len(files) == (code == 0)
            if code:
                raise Refused(code, text.rstrip(b"\0").decode())
        except Exception:
            self.socket.close()
            raise
        (self.file,) = files
        self.memory = mmap.mmap(self.file, 0)
        self.bytes = np.frombuffer(self.memory, np.uint8)
        self.posted = self.read = 0
        self.top = HEAP
        self.set(CLIENT_ASLEEP, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
        os.close(self.file)

    def get(self, counter):
        return memoryview(self.memory).cast("I")[counter // 4]

    def set(self, counter, value):
        memoryview(self.memory).cast("I")[counter // 4] = value

    def place(self, data):
        """The extent of a copy of `data`, or of that many bytes."""
        offset, size = self.top, data if isinstance(data, int) else len(data)
        self.top += size + 15 & -16
        if not isinstance(data, int):
            self.memory[offset : offset + size] = data
        return offset, size

    def prepare(self, request, room=4096):
        """The extents of a GemvRequest, or of its bytes, by name."""
        extents, table = {}, b""
        if not isinstance(request, bytes):
            request = pb.GemvRequest.FromString(request.SerializeToString())
            for number, name in ((2, "b"), (3, "sfb"), (5, "x")):
                extents[name] = self.place(getattr(request, name))
                table += struct.pack("3I", number, *extents[name])
                request.ClearField(name)
            for mask in request.row_masks:
                extents["mask"] = self.place(mask)
                table += struct.pack("3I", 12, *extents["mask"])
            request.ClearField("row_masks")
            request = request.SerializeToString()
        contents = (request, table, room, room, 2048)
        return {**extents, **{name: self.place(each) for name, each in zip(EXTENTS, contents)}}

    def post(self, request_id=0, kind=GEMV, timeout_ns=0, **extents):
        numbers = [number for name in EXTENTS for number in extents.get(name, (0, 0))]
        place = REQUESTS + self.posted % 2048 * 64
        struct.pack_into("2IQ10I8x", self.memory, place, request_id, kind, timeout_ns, *numbers)
        self.posted += 1
        self.set(POSTED, self.posted)
        self.socket.send(b"\0")

    def completion(self):
        """(id, code, count, width, text_size), or None once the server has closed the channel."""
        for _ in range(100 * PATIENCE_SECONDS):
            self.set(CLIENT_ASLEEP, 1)
            if self.get(COMPLETED) != self.read:
                self.read += 1
                return struct.unpack_from(
                    "5I", self.memory, COMPLETIONS + (self.read - 1) % 512 * 32
                )
            closed = select.select([self.socket], [], [], 0.01)[0] and self._is_closed()
            if closed and self.get(COMPLETED) == self.read:
                return None
        raise TimeoutError

    def _is_closed(self):
        try:
            return not self.socket.recv(4096)
        except ConnectionResetError:
            return True

    def contents(self, extent, size):
        return self.memory[extent[0] : extent[0] + size]

    def reply(self, extents, c_type=F32, has_rows=False):
        """The next completion, as a GemvResponse."""
        _, code, count, width, text_size = self.completion()
        text = self.contents(extents["text"], text_size).decode(errors="replace")
        if code:
            raise Refused(code, count * width if code == NEEDS_ROOM else text)
        rows = self.contents(extents["rows"], 4 * count * width * has_rows)
        return pb.GemvResponse(
            c=self.contents(extents["values"], count * width * (4 if c_type == F32 else 2)),
            rows=np.frombuffer(rows, np.uint32).tolist(),
            **{"c_type": c_type, "count": count, "width": width, "weight_version": text},
        )

    def Gemv(self, request, room=0):
        self.top = HEAP
        extents = self.prepare(request, room)
        self.post(**extents)
        fields = pb.GemvRequest() if isinstance(request, bytes) else request
        try:
            return self.reply(extents, fields.c_type or 1, fields.top_k > 0)
        except Refused as refusal:
            if refusal.args[0] != NEEDS_ROOM or room:
                raise
            return self.Gemv(request, 4 * refusal.args[1])

    def gemv(self, weight_id, vectors, **fields):
        return self.Gemv(gemv_request(weight_id, vectors, **fields))
