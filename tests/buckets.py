"""Choosing a test's emulator, and having it fail."""

import json
import os
import urllib.parse
import urllib.request
import uuid

import pytest

from data.storage.addresses import store_of
from tests.emulators import SERVERS


def new_folder(request, store):
    request.getfixturevalue(f"{store}_emulator")
    return f"{store}://podtune/{uuid.uuid4().hex}"


def on_stores(*stores):
    """Runs a test with a `bucket` of each of these stores."""
    return pytest.mark.parametrize("bucket", stores, indirect=True)


def order_fault(bucket, status=0, first=0, count=0, **options):
    """Returns the requests since the last order, each with whether it was failed."""
    query = f"?{urllib.parse.urlencode(options)}" if options else ""
    server = os.environ[SERVERS[store_of(bucket)]]
    with urllib.request.urlopen(f"{server}/fault/{status}/{first}/{count}{query}") as reply:
        return json.load(reply)


def retry_briefly(monkeypatch):
    """gcsfs would wait half a minute before giving up, and tensorstore for minutes."""
    monkeypatch.setattr("gcsfs.retry.min", lambda *_: 0, raising=False)
    monkeypatch.setattr("data.storage.s3.ARRAY_RETRIES", {"max_retries": 1, "initial_delay": "1ms", "max_delay": "2ms"})
    monkeypatch.setattr("data.storage.s3.FileSystem.retries", 1)
