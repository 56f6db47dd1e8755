"""torchrun, whose store would listen on every address. It shares one that is open already, on loopback alone."""

import socket
import sys

import torch.distributed as dist
import torch.distributed.run


def open_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


if __name__ == "__main__":
    store = open_store()
    torch.distributed.run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
