"""Carries bytes between a listener and a server that its clients cannot reach themselves."""

import contextlib
import select
import socket
import threading


@contextlib.contextmanager
def accepting(listener, handle):
    """Calls `handle` with each connection, on a thread of its own, until the block ends."""

    def serve(connection):
        with connection, contextlib.suppress(OSError):
            handle(connection)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def relay(client, server, on_reply=lambda data: None):
    """Copies both ways until the server hangs up. A client that has finished sending still gets its answer."""
    other = {client: server, server: client}
    with server:
        while server in other:
            source = select.select(other, [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                other.pop(source).shutdown(socket.SHUT_WR)
                continue
            if source is server:
                on_reply(data)
            other[source].sendall(data)
