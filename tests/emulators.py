"""Starting the emulators of both stores on loopback, and pointing every library at them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

SERVERS = {"gs": "STORAGE_EMULATOR_HOST", "s3": "AWS_ENDPOINT_URL"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def point_at_emulators():
    """This must precede the first use of a bucket, so that no library asks a cloud's metadata server."""
    gs, s3 = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]  # a developer's own profile or endpoint would win over those below
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{s3}",
        AWS_ACCESS_KEY_ID="emulator",
        AWS_SECRET_ACCESS_KEY="emulator",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{s3}",
        AWS_MAX_ATTEMPTS="2",  # or each fault that lasts would be retried for seconds
        STORAGE_EMULATOR_HOST=f"http://{gs}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{gs}",
        NO_GCE_CHECK="true",
        GCE_METADATA_ROOT=gs,
        GCE_METADATA_HOST=gs,
        GCE_METADATA_IP=gs,
    )


@contextlib.contextmanager
def emulating(store, folder):
    address, script = os.environ[SERVERS[store]], Path(__file__).with_name(f"{store}_emulator.py")
    command = [sys.executable, script, address.rpartition(":")[2]]
    server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"{address}/fault/0/0/0").close()
                break
            except OSError:
                time.sleep(0.1)
        else:
            raise TimeoutError(f"{script.name} did not start")
        yield
    finally:
        server.kill()
        server.wait()
