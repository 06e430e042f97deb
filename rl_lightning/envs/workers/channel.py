"""Numbered messages over a socket."""

import socket
import struct
from collections.abc import Callable

_HEADER = struct.Struct("qq")
_CHUNK_BYTES = 2**16


class Channel:
    """Unlike a multiprocessing Connection, it can give up on a peer that stops in the middle of a message.

    Args:
        connection: One end of a socket pair.
        on_silence: Called whenever the socket's timeout passes. It raises to end the wait.
    """

    def __init__(self, connection: socket.socket, on_silence: Callable[[], None] = lambda: None) -> None:
        self._connection, self._on_silence = connection, on_silence
        self._received = bytearray()

    def send(self, number: int, payload: bytes) -> None:
        unsent = memoryview(_HEADER.pack(number, len(payload)) + payload)
        while unsent:
            try:
                unsent = unsent[self._connection.send(unsent) :]
            except TimeoutError:
                self._on_silence()

    def receive(self) -> tuple[int, bytes]:
        """The next message. Raises `ConnectionError` once the peer is gone."""
        self._fill(_HEADER.size)
        number, length = _HEADER.unpack_from(self._received)
        end = _HEADER.size + length
        self._fill(end)
        payload = bytes(self._received[_HEADER.size : end])
        del self._received[:end]
        return number, payload

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            try:
                chunk = self._connection.recv(_CHUNK_BYTES)
            except TimeoutError:
                self._on_silence()
                continue
            if not chunk:
                raise ConnectionError("the other process closed the connection")
            self._received += chunk

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()
