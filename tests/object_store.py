"""A real S3 server, SeaweedFS, on the loopback address, and a proxy that delays or stops it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

KEY_ID, SECRET = "TESTKEYID0123456789", "test-secret-0123456789"
BUCKET = "pathology"


def find_weed():
    """On the PATH, or where `.ci/run` installs it."""
    installed = Path(__file__).parents[1] / ".tools" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=installed)


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the port of a server that has one empty bucket."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    user = {"accessKey": KEY_ID, "secretKey": SECRET}
    identity = {
        "name": "test",
        "credentials": [user],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "master.peers": "none",
        "volume.max": 32,
        "volume.minFreeSpace": "0",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
    }
    command = [find_weed(), "server", "-s3", *(f"-{name}={v}" for name, v in options.items())]
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=others, stdout=log, stderr=log) as server,
    ):
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            store = S3Store(
                BUCKET,
                endpoint=endpoint,
                aws_endpoint_url_s3=endpoint,
                access_key_id=KEY_ID,
                secret_access_key=SECRET,
                client_options={"allow_http": True},
                retry_config={"max_retries": 0},
            )
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(BaseError, OSError):
                    store.put("ready", b"ready")  # an administrator's first write makes the bucket
                    store.delete("ready")
                    break
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()
            for part in ("s3", "master", "volume", "filer"):
                name = f"seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)


class Proxy:
    """Passes connections on to the server. It counts requests and the bytes that come back.

    Each request waits for `delay` seconds. `gate` sees its first line and headers, and returns
    True to pass it on, False to drop the connection, or the bytes of an answer.
    """

    def __init__(self, port, *, delay=0.0):
        self._target, self.delay, self.gate = port, delay, lambda head: True
        self.requests, self.fetched = [], 0
        self._counting = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pump in (self._ask, self._answer):
                    threading.Thread(target=pump, args=(client, server), daemon=True).start()

    def _ask(self, client, server):
        with contextlib.suppress(OSError), client.makefile("rb") as stream:
            while lines := list(iter(lambda: stream.readline().rstrip(), b"")):
                head = b"\r\n".join(lines).decode()
                length = head.lower().partition("content-length: ")[2].partition("\r")[0]
                body = stream.read(int(length or 0))
                self.requests.append(head)
                time.sleep(self.delay)
                if not (verdict := self.gate(head)):
                    break
                if verdict is True:
                    server.sendall(head.encode() + b"\r\n\r\n" + body)
                else:
                    client.sendall(verdict)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, client, server):
        with contextlib.suppress(OSError), client, server:
            while data := server.recv(1 << 20):
                with self._counting:
                    self.fetched += len(data)
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
