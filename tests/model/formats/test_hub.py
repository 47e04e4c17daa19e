"""Hub ids, with a server on loopback standing in for the Hub."""

import hashlib
import json
import re
import shutil
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from model.errors import ModelError, Unreachable
from model.formats.hub import PAUSES_SECONDS
from model.formats.peft_reader import open_adapter
from model.formats.source import open_model
from model.lora import Adapter
from tests.emulators import free_port
from tests.model.formats.support import TINY, assert_identical, read_all, read_json, write_checkpoint, write_model
from train.convert import convert

COMMIT = "c0ffee00" * 5
LISTING, WEIGHTS = "GET /api/", r"GET .*\.safetensors"


class Handler(BaseHTTPRequestHandler):
    """`server.faults` lists what goes wrong next: a pattern of the request, and a status, "reset" or "stall"."""

    def do_GET(self):
        path, faults = self.path.partition("?")[0], self.server.faults
        fault = faults.pop(0)[1] if faults and re.match(faults[0][0], f"{self.command} {path}") else 200
        repository, kind, name = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)/(\w+)/\w+/?(.*)", path).groups()
        files = {file.name: file.read_bytes() for file in (self.server.folder / repository).iterdir()}
        listings = {
            "revision": {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]},
            "tree": [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files],
        }
        body = files[name] if kind == "resolve" else json.dumps(listings[kind]).encode()
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body if isinstance(fault, int) else body[:10])
        if fault == "stall":
            self.rfile.read()  # until the client gives up
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def use_endpoint(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.pauses = tmp_path / "hub", [], []
        use_endpoint(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server):
    """The folder whose owner/name subfolders are served. Downloads go to cache/ beside it."""
    return server.folder


@pytest.mark.parametrize("to", ["hf", "eole"])
def test_a_commit_is_pinned_and_weights_come_only_when_needed(to, hub, tmp_path):
    arrays = write_model(hub / "owner/name", to=to)
    (hub / "owner/name/pytorch_model.bin").write_text("never downloaded")
    model = open_model("owner/name")
    assert (model.pinned, model.architecture) == (f"owner/name@{COMMIT}", TINY)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    assert_identical(read_all(model.pinned), arrays)
    assert not list(tmp_path.glob("cache/**/*.bin"))


def test_a_repository_without_safetensors_is_refused(hub):
    write_model(hub / "owner/name")
    for path in hub.glob("owner/name/model*"):
        path.unlink()
    with pytest.raises(ModelError, match=r"no safetensors weights.*save_pretrained"):
        read_all("owner/name")


def test_an_adapter_and_its_base_can_both_be_on_the_hub(hub, tmp_path):
    write_model(hub / "owner/name")
    trained = write_checkpoint(tmp_path / "run", adapter=Adapter(2, 2), base="owner/name")
    convert(str(tmp_path / "run"), str(hub / "owner/tuned"), to="peft")
    config = read_json(hub / "owner/tuned/adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/name", COMMIT)
    opened = open_adapter("owner/tuned", TINY)
    assert_identical({name: opened.read(name) for name in opened.specs}, trained)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated. Ask for access at https://huggingface.co/owner/name.*HF_TOKEN"),
        ("RepositoryNotFoundError", "neither a folder here nor a model"),
        ("RevisionNotFoundError", "no branch, tag or commit v2"),
        ("HfHubHTTPError", "could not be downloaded: refused"),
    ],
)
def test_a_refusal_by_the_hub_names_the_remedy(error, message, monkeypatch):
    raised = getattr(huggingface_hub.errors, error)("refused", response=mock.Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=raised))
    with pytest.raises(ModelError, match=message):
        open_model("owner/name@v2")


@pytest.mark.parametrize(
    ("request_", "fault"),
    [(LISTING, each) for each in (408, 429, 503, "reset")] + [(WEIGHTS, each) for each in (429, 500, "reset")],
)
def test_a_passing_fault_is_retried_and_then_called_unreachable(request_, fault, server, hub):
    arrays = write_model(hub / "owner/name")
    server.faults += [(request_, fault)] * 100
    with pytest.raises(Unreachable, match="keeps failing to send owner/name"):
        read_all("owner/name")
    assert server.pauses.count(PAUSES_SECONDS[-1]) == 1
    del server.faults[2:]
    assert_identical(read_all("owner/name"), arrays)
    assert not server.faults


def test_a_transfer_that_stalls_is_a_passing_fault(server, hub, monkeypatch):
    write_model(hub / "owner/name")
    model = open_model("owner/name")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    server.faults += [(WEIGHTS, "stall")] * 100
    with pytest.raises(Unreachable, match="timed out"):
        model.fetch()


@pytest.mark.parametrize("fault", [401, 403, 404, "offline", "no connection"])
def test_what_waiting_cannot_mend_is_bad_input(fault, server, hub, monkeypatch):
    write_model(hub / "owner/name")
    if fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "no connection":
        use_endpoint(monkeypatch, free_port())
    else:
        server.faults += [(LISTING, fault)] * 100
    with pytest.raises(ModelError) as raised:
        open_model("owner/name")
    assert (raised.type, server.pauses) == (ModelError, [])


@pytest.mark.parametrize("failures", [1, 2, 3])
def test_a_partial_snapshot_is_not_taken_for_a_whole_one(failures, server, hub):
    """transformers leaves one, which snapshot_download returns as it is when the Hub fails."""
    write_model(hub / "owner/name")
    (hub / "owner/name/generation_config.json").write_text('{"eos_token_id": 7}')
    huggingface_hub.hf_hub_download("owner/name", "config.json")
    server.faults += [(LISTING, 503)] * failures
    assert open_model("owner/name").generation["eos_token_id"][0] == 7


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_cached_model_needs_no_hub(has_listing, server, hub, tmp_path, monkeypatch):
    arrays = write_model(hub / "owner/name")
    read_all("owner/name")
    if has_listing:
        server.faults += [(LISTING, 503)] * 100
    else:
        for listings in tmp_path.glob("cache/*/trees"):
            shutil.rmtree(listings)
        use_endpoint(monkeypatch, free_port())
    assert_identical(read_all("owner/name"), arrays)
