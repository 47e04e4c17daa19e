"""W&B's and MLflow's real clients, against a folder or a server on loopback."""

import getpass
import http.server
import json
import socket
import sys
import threading
import time

import pytest

from tests.emulators import free_port
from tests.train.support import ROOT, column, metrics, write_config
from train import api
from train.config.load import load_config
from train.console import printing_warnings
from train.errors import Interrupted
from train.run import trackers
from train.run.trackers import Trackers

SECRET = "The staff code is ZEBRA."
PRIVATE = {"data.system": SECRET, "tokenizer.template_vars": {"a": SECRET}}
PROJECT = {"name": "trial", "entity": {"name": "team"}}


@pytest.fixture(autouse=True)
def on_this_machine(tmp_path, monkeypatch):
    """No library reports on its own use, reads the user's keys, or has any server but the test's."""
    variables = trackers.MLFLOW_DEFAULTS | {
        "HOME": str(tmp_path / "home"),
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_TRACKING_URI": str(tmp_path / "store"),
        "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}",
        "WANDB_API_KEY": "a" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "online",
    }
    (tmp_path / "home").mkdir()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


@pytest.fixture
def store(on_this_machine, tmp_path):
    import mlflow

    return mlflow.MlflowClient(str(tmp_path / "store"))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(body := self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.server.is_answering.wait()
        asked = json.loads(body).get("variables", {}) if self.path == "/graphql" else {}
        url = f"http://127.0.0.1:{self.server.server_port}/file"
        data = {  # one answer serves all of W&B's queries
            "viewer": {"entity": "team"},
            "upsertBucket": {"bucket": {"id": "1", "name": asked.get("name"), "project": PROJECT}},
            "createRunFiles": {"files": [{"name": name, "uploadUrl": url} for name in asked.get("files", [])]},
        }
        answer = json.dumps({"data": data}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(on_this_machine, monkeypatch):
    """It stands for both trackers' servers, and answers with its `status` while `is_answering` is set."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.received, server.is_answering = 200, [], threading.Event()
        server.handle_error = lambda *_: None  # a client that has given up has closed its socket
        server.is_answering.set()
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.status = 403
        server.is_answering.set()
        for sender in senders():
            sender.join(30)
        server.shutdown()


def senders():
    return [thread for thread in threading.enumerate() if isinstance(thread, trackers.Sender)]


def opened(folder, tracker, earlier=()):
    return Trackers(load_config("tiny.yaml", {f"log.{tracker}": "trial"}), "run", "abc", folder, lambda: list(earlier))


def runs_in(store):
    return store.search_runs([store.get_experiment_by_name("trial").experiment_id], run_view_type=3)


def curve(store, run, name):
    return sorted((each.step, each.value) for each in store.get_metric_history(run.info.run_id, name))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_mlflow_has_one_run_with_each_step_once_and_nothing_private(config, inputs, store, stop_at, tmp_path):
    log = {"log.mlflow": "trial", "log.tags": ["first", "team=nlp"], "run.steps": 4, "data.eval": inputs / "eval.jsonl"}
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, log | PRIVATE)
    assert [(run.info.run_name, run.info.status) for run in runs_in(store)] == [("run", "KILLED")]
    lines = api.train(config, log | PRIVATE | {"log.name": "longer"})
    (run,) = runs_in(store)
    assert (run.info.run_name, run.info.status) == ("longer", "FINISHED")
    assert (run.data.tags["first"], run.data.tags["team"]) == ("true", "nlp")
    assert run.data.params["optimizer.learning_rate"] == "0.003"
    for name in ("loss", "eval_loss"):
        assert curve(store, run, name) == [(line["step"], line[name]) for line in lines if name in line]
    told = f"{run.data.to_dictionary()} {run.info.user_id}"
    assert not [text for text in ("ZEBRA", str(tmp_path), str(inputs), str(ROOT), getpass.getuser()) if text in told]


def test_mlflow_gets_what_it_missed_and_no_step_again(store, tmp_path):
    lines = [{"step": step, "loss": 1 / step, "<lambda>": 2, "grad_norm": None} for step in range(1, 501)]
    lines.insert(2, {"step": 2, "eval_loss": 0.5})
    # The second start repeats a step, as after a kill. The third follows one that the server saw nothing of.
    for saved, done in [(0, 2), (1, 4), (500, 501)]:
        tracked = opened(tmp_path, "mlflow", lines[:saved])
        for line in lines[saved:done]:
            tracked.log(line)
        tracked.close()
    (run,) = runs_in(store)
    assert curve(store, run, "loss") == [(step, 1 / step) for step in range(1, 501)]
    assert curve(store, run, "eval_loss") == [(2, 0.5)] and set(run.data.metrics) == {"loss", "eval_loss", "_lambda_"}


def test_a_run_goes_on_when_mlflow_refuses_it_midway(config, store, capsys):
    def delete(line):
        if line["step"] == 2:
            until(lambda: store.get_experiment_by_name("trial") and any(x.data.metrics for x in runs_in(store)))
            store.delete_run(runs_in(store)[0].info.run_id)

    api.train(config, {"log.mlflow": "trial", "run.steps": 4}, callbacks=[delete])
    assert column(metrics(config["output"]), "step") == [1, 2, 3, 4]
    assert capsys.readouterr().err.count("Warning: MLflow") == 1


@pytest.mark.ci
def test_wandb_gets_the_name_the_tags_and_nothing_private_under_one_id(config, inputs, server, tmp_path, capsys):
    def print_secret(_):
        until(lambda: sys.modules["wandb"].run)
        print(SECRET)

    log = {"log.wandb": "trial", "log.name": "my-name", "log.tags": ["my-tag"]}
    for steps in (1, 2):
        server.received.clear()
        lines = api.train(config, log | PRIVATE | {"run.steps": steps}, callbacks=[print_secret])
        told = b"".join(server.received).decode(errors="replace")
        run_id = json.loads((tmp_path / "run/run.json").read_text())["curves_id"]
        for text in (f'"{run_id}"', '"my-name"', '"my-tag"', "optimizer.learning_rate", str(lines[-1]["loss"])):
            assert text in told
        private = ("ZEBRA", str(tmp_path), str(inputs), str(ROOT), sys.prefix, f'"{socket.gethostname()}"')
        assert not [text for text in private if text in told]
    assert "Warning: W&B" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tracker", "fault"),
    [
        ("mlflow", "refuses"),
        ("mlflow", "hangs"),
        ("mlflow", "is down"),
        ("wandb", "has no key"),
        *(pytest.param("wandb", fault, marks=pytest.mark.ci) for fault in ("refuses", "hangs", "hangs midway")),
    ],
)
def test_a_failing_server_costs_one_warning_and_a_bounded_wait(tracker, fault, server, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(trackers.CLOSING_SECONDS, "FINISHED", 1)
    server.status = 403 if fault == "refuses" else 200
    if fault == "hangs":
        monkeypatch.setattr(trackers, "WANDB_START_SECONDS", 2)
        server.is_answering.clear()
    elif fault == "is down":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    elif fault == "has no key":
        monkeypatch.delenv("WANDB_API_KEY")
    with printing_warnings():
        tracked = opened(tmp_path, tracker)
        if fault == "hangs midway":
            until(lambda: sys.modules["wandb"].run)
            server.is_answering.clear()
        began = time.monotonic()
        for step in range(1, 1000):
            tracked.log({"step": step, "loss": 1.0})
        assert time.monotonic() < began + 1
        tracked.close()
        assert time.monotonic() < began + 4
        if tracker == "wandb":
            sys.modules["wandb"].teardown()  # as it does before the process may exit
            assert time.monotonic() < began + 15
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning:")]
    assert ("wandb login" in warning) == (fault == "has no key")


def test_later_saves_of_a_trainer_do_not_wait_for_a_server_that_hangs(server, tmp_path, monkeypatch):
    monkeypatch.setitem(trackers.CLOSING_SECONDS, "FINISHED", 0.1)
    server.is_answering.clear()
    for _ in range(3):
        opened(tmp_path, "mlflow").close()
    assert len(senders()) == 1


@pytest.mark.parametrize(
    ("overrides", "lacking", "message"),
    [
        (["log.mlflow=a"], "mlflow", "pip install mlflow-skinny"),
        (["log.wandb=a"], "wandb", "pip install wandb"),
        (["log.mlflow=a"], "MLFLOW_TRACKING_URI", "needs MLFLOW_TRACKING_URI"),
        (["log.mlflow=a", "log.tags=[c++]"], "", "MLflow refuses 'c++'"),
        (["log.wandb=a", f"log.tags=[{'a' * 65}]"], "", "at most 64"),
    ],
)
def test_what_could_never_work_is_refused_before_the_model_is_opened(
    overrides, lacking, message, config, command, tmp_path, monkeypatch
):
    file = write_config(tmp_path / "config.yaml", config)
    with monkeypatch.context() as patch:
        if lacking.isupper():
            patch.delenv(lacking)
        elif lacking:
            patch.setitem(sys.modules, lacking, None)
        patch.setattr("train.run.opening.checked_source", None)
        assert message in command("--config", file, *overrides, status=2).err
