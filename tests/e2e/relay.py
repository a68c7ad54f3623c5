"""A stand-in for a client's machine that freezes in the midst of a reply."""

import contextlib
import select
import socket
import threading


class FreezingRelay:
    """Forwards one connection until the server has sent `after_bytes`, and then reads no more."""

    def __init__(self, server_address, after_bytes):
        self._sockets = contextlib.ExitStack()
        listener = self._sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        host, _, port = server_address.rpartition(":")
        server = self._sockets.enter_context(socket.create_connection((host, port)))
        # Otherwise the kernel may grow it to hold the whole reply.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.frozen = threading.Event()
        threading.Thread(
            target=self._run, args=(listener, server, after_bytes), daemon=True
        ).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.close()

    def _run(self, listener, server, bytes_left):
        client = self._sockets.enter_context(listener.accept()[0])
        while bytes_left > 0:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                return
            if source is server:
                bytes_left -= len(data)
            (client if source is server else server).sendall(data)
        self.frozen.set()
