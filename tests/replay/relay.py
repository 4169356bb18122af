"""A relay on localhost, between a test's own client and server, that can drop the connection."""

import contextlib
import socket
import threading
import time

_PREFACE, _HEADER, _DATA, _HEADERS = 24, 9, 0, 1


class Relay:
    """It passes on whole HTTP/2 frames, and counts as messages those of calls."""

    def __init__(self, port):
        self.port = port
        """The server's, which a test may change."""
        self.has_cut = False
        self.stall = 0
        """The seconds for which the next large frame is held back."""
        self.downstream = threading.Event()
        """Clear it to hold back what the server sends."""
        self.downstream.set()
        self._countdown, self._lock, self._sockets = None, threading.RLock(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_at(self, message):
        """Pass on that many messages, and half of the next. None never cuts."""
        with self._lock:
            self._countdown, self.has_cut = message, False

    def cut(self):
        with self._lock:
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self._countdown, self._sockets, self.has_cut = None, [], True
        self.downstream.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.port)) as server,
        ):
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets += [client, server]
            server.sendall(client.recv(_PREFACE, socket.MSG_WAITALL))
            back = threading.Thread(target=self._pump, args=[server, client, True], daemon=True)
            back.start()
            self._pump(client, server, False)
            back.join()

    def _pump(self, source, target, is_downstream):
        with contextlib.suppress(OSError):
            while len(frame := source.recv(_HEADER, socket.MSG_WAITALL)) == _HEADER:
                if length := int.from_bytes(frame[:3]):
                    frame += source.recv(length, socket.MSG_WAITALL)
                if length > 10_000:
                    stall, self.stall = self.stall, 0
                    time.sleep(stall)
                if is_downstream:
                    self.downstream.wait()
                with self._lock:
                    if frame[3] in (_DATA, _HEADERS) and self._countdown is not None:
                        self._countdown -= 1
                        if self._countdown < 0:
                            target.sendall(frame[: len(frame) // 2])
                            self.cut()
                target.sendall(frame)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
