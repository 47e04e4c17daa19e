"""llama.cpp's server and Ollama, on loopback. `make servers` installs both."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest

from tests.emulators import free_port


def needs(program):
    return pytest.mark.skipif(
        not shutil.which(program), reason=f"no {program}: `make servers` installs llama-server and ollama"
    )


@contextmanager
def _serving(command, port, ready, **variables):
    def ask(path, **body):
        content = json.dumps(body).encode() if body else None
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", content, 300) as response:
            return json.load(response)

    with subprocess.Popen(list(map(str, command)), env=os.environ | variables) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None
                try:
                    ask(ready)
                    break
                except OSError:
                    time.sleep(0.1)
            yield ask
        finally:
            server.terminate()  # which lets Ollama end its own runner


def llama_server(gguf, *options):
    port = free_port()
    command = ["llama-server", "-m", gguf, "--offline", "--host", "127.0.0.1", "--port", port, "--ctx-size", 1024]
    return _serving([*command, "--threads", 1, "--parallel", 1, *options], port, "health")


@contextmanager
def ollama(folder, home):
    """Ollama, with the model of this folder as `mine`."""
    port = free_port()
    variables = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _serving(["ollama", "serve"], port, "api/version", **variables) as ask:
        subprocess.run(["ollama", "create", "mine"], cwd=folder, env=os.environ | variables, check=True)
        yield ask


def chat_ids(ask, messages):
    prompt = ask("apply-template", messages=messages)["prompt"]
    return ask("tokenize", content=prompt, add_special=True)["tokens"]


def log_prob(ask, ids, token):
    """llama.cpp reports a token's probability before the bias that forces it."""
    found = ask("completion", prompt=ids, n_predict=1, n_probs=1, temperature=0, logit_bias=[[token, 1000]])
    (chosen,) = found["completion_probabilities"]
    assert chosen["id"] == token
    return chosen["logprob"]
