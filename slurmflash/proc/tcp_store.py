"""Makes torch's key-value store listen on a socket that is already open."""

import os
import socket

import torch
from torch.distributed import TCPStore


def serve_on(listener: socket.socket) -> TCPStore:
    """The store takes the socket over. Left to itself, torch would listen on every interface."""
    host, port = listener.getsockname()
    # The libuv server takes a socket only from torch 2.8 on. USE_LIBUV is torch's switch, for builds without it.
    libuv = torch.__version__ >= "2.8" and os.environ.get("USE_LIBUV", "1") == "1"
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=libuv
    )
