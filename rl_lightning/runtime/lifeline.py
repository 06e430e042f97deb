"""Tells every rank when one of them fails, dies or drops off the network.

A collective that has lost a rank says neither which nor why, and under NCCL or across a broken network it waits
for half an hour. So each rank also holds an idle TCP connection to rank 0. The kernel probes it, which a heartbeat
thread could not do while a slow env holds the GIL.
"""

import os
import re
import socket
import sys
import threading
from contextlib import suppress

import torch.distributed as dist

from rl_lightning import ranks
from rl_lightning.errors import RankError, RLLightningError

# How long a host may answer no probe.
SILENCE_SECONDS = 30
# How long a rank that has been told gets to end by itself.
GRACE_SECONDS = 10.0
RESUME = "Resume from the last checkpoint."

_PROBE_SECONDS = 5
_NEWS_SECONDS = 2.0
_DONE = "done"


def is_lost_contact(error: BaseException) -> bool:
    """Whether a collective failed. Gloo raises plain RuntimeErrors that name its own source files."""
    from_gloo = type(error) is RuntimeError and bool(re.search(r"gloo[/\\]", str(error)))
    return from_gloo or isinstance(error, dist.DistError | RankError)


class Lifeline:
    """Every rank makes one at the same point, and closes it when its fit or test is over."""

    def __init__(self) -> None:
        self._rank = dist.get_rank()
        self._news, self._was_told = "", False
        self._has_news, self._is_closed = threading.Event(), threading.Event()
        self._peers = self._accept() if self._rank == 0 else self._connect()
        for rank, peer in self._peers.items():
            _keep_alive(peer)
            threading.Thread(target=self._listen, args=(rank, peer), name="lifeline", daemon=True).start()

    def _accept(self) -> dict[int, socket.socket]:
        host = os.environ.get("MASTER_ADDR", "127.0.0.1")
        both = host != "127.0.0.1" and socket.has_dualstack_ipv6()
        with socket.create_server(
            (host if host == "127.0.0.1" else "", 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
        ) as server:
            ranks.gather(server.getsockname()[1])
            server.settimeout(SILENCE_SECONDS)
            try:
                peers = [server.accept()[0] for _ in range(1, ranks.world_size())]
                return {int.from_bytes(peer.recv(4, socket.MSG_WAITALL)): peer for peer in peers}
            except OSError as error:
                raise RankError(f"Not every rank reached rank 0: {error}. Open the firewall between them.") from None

    def _connect(self) -> dict[int, socket.socket]:
        address = os.environ.get("MASTER_ADDR", "127.0.0.1"), ranks.gather(None)[0]
        try:
            peer = socket.create_connection(address, SILENCE_SECONDS)
            peer.sendall(self._rank.to_bytes(4))
        except OSError as error:
            raise RankError(
                f"Rank {self._rank} cannot reach rank 0 at {address[0]}: {error}. Make MASTER_ADDR rank 0's host, "
                "and open the firewall between them."
            ) from None
        return {0: peer}

    def _listen(self, rank: int, peer: socket.socket) -> None:
        told, loss = "", f"Rank {rank} was killed or crashed."
        try:
            with peer.makefile(encoding="utf-8", errors="replace") as lines:
                told = lines.readline().strip()
        except ConnectionResetError:
            pass
        except OSError:
            loss = f"Rank {rank}'s host has not answered for {SILENCE_SECONDS} s."
        if told == _DONE or self._is_closed.is_set() or self._has_news.is_set():
            return
        self._news, self._was_told = told or f"{loss} {RESUME}", bool(told)
        self._has_news.set()
        self._tell(self._news)
        # Nothing can interrupt a collective, or an env that hangs.
        if not self._is_closed.wait(GRACE_SECONDS):
            print(self._news, file=sys.stderr, flush=True)
            os._exit(1)

    def _tell(self, news: str) -> None:
        for peer in self._peers.values():
            with suppress(OSError):
                peer.sendall(f"{' '.join(news.split())}\n".encode(errors="replace"))

    def close(self, error: BaseException | None = None) -> None:
        """Tell the others how this rank ended. An error that another rank's end caused gets that rank's message."""
        if error is None:
            self._tell(_DONE)
        elif is_lost_contact(error) and self._has_news.wait(_NEWS_SECONDS):
            error.args = (self._news,)
        else:
            cause = error if isinstance(error, RLLightningError) else repr(error)
            self._tell(f"Rank {self._rank} failed: {cause}")
        if isinstance(error, RLLightningError):
            error.is_shared = self._was_told or not isinstance(error, RankError)
        self._is_closed.set()
        for peer in self._peers.values():
            with peer, suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)


def _keep_alive(peer: socket.socket) -> None:
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = SILENCE_SECONDS // _PROBE_SECONDS - 1
    for name, value in (("TCP_KEEPIDLE", _PROBE_SECONDS), ("TCP_KEEPINTVL", _PROBE_SECONDS), ("TCP_KEEPCNT", probes)):
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
