"""What the commands do, for notebooks and scripts. Each `config` is a file, a shipped recipe's name or a dict."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from jax.sharding import Mesh

from data.errors import DataError
from data.prompts import Prompt
from data.rows.batch import Batch
from data.sources.asking import prompt_ids
from data.sources.memory import json_lines
from data.sources.vendors import respelled_tools
from data.text.tools import read_tools
from model.decoder import Decoder
from model.errors import ModelError, is_crash
from model.formats.files import configure_buckets, is_folder, write_whole
from model.formats.source import open_model
from model.pretrained import LiveModel, mesh_for
from train.answers.tools import Tools
from train.commands import convert as convert_command
from train.commands import evaluate as evaluate_command
from train.commands import train as train_command
from train.commands.generate import Responder
from train.commands.init import starter_config
from train.commands.load import load_model
from train.commands.plan import plan_facts, plan_for
from train.commands.preview import preview_config
from train.config.load import config_text
from train.config.schema import Config
from train.console import printing_warnings
from train.errors import BAD_INPUT, CRASH_REMEDY, ConfigError, Interrupted, TrainingError
from train.hosts.process import configure_process
from train.inputs.settings import cache_folder, output_folder
from train.objectives import Objective, sequence_sums
from train.optimizer import MakeOptimizer
from train.output.metrics import read_metrics
from train.output.resume import check_output_of, load_for_its_output, read_record
from train.run import Callback, Custom

__all__ = [
    "Batch",
    "ConfigError",
    "DataError",
    "Interrupted",
    "ModelError",
    "TrainingError",
    "convert",
    "evaluate",
    "generate",
    "init",
    "load",
    "plan",
    "preview",
    "save",
    "sequence_sums",
    "train",
]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Mapping[str, Any] | None
Records = Iterable[Any] | None  # dicts, or a table of pandas, Polars, Arrow or `datasets`
Scores = Sequence[str | Callable[..., Any]]  # as in `eval.scores`, or functions in the signature of TRL's rewards


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """What the command line does around each command."""
    configure_buckets()
    configure_process()
    with printing_warnings():
        try:
            yield
        except RuntimeError as error:
            if is_crash(error):
                raise TrainingError(CRASH_REMEDY) from error
            raise


convert = _command()(convert_command.convert)
init = _command()(starter_config)


def _listed(**lists: Scores) -> dict[str, Any]:
    for name, given in lists.items():
        if not isinstance(given, list | tuple) or not all(callable(each) or isinstance(each, str) for each in given):
            raise ConfigError(f"{name} is a list of functions.")
    return lists


def _as_file(records: Records, cache: Path, earlier: Any) -> str:
    """Named after its content, so that the same records resume the same run. That run has them at `earlier`."""
    lines = json_lines(records)
    name = f"records/{hashlib.sha256(lines).hexdigest()[:32]}.jsonl"
    path = epath.Path(earlier if str(earlier).endswith(name) else cache / name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, lines, is_private=True)
    except OSError as error:
        raise DataError(f"The records cannot be kept ({error}). Make room at {path.parent}.") from None
    return str(path)


def _config(
    source: ConfigSource,
    overrides: Overrides,
    data: Records = None,
    eval_data: Records = None,
    resumes: bool = False,
    load: Callable[[Any, Mapping[str, Any]], Config] = load_for_its_output,
) -> Config:
    def loaded(files: Mapping[str, str]) -> Config:
        paths = {f"data.{key}": path for key, path in files.items()}
        return load(source if isinstance(source, Mapping) else os.fspath(source), {**(overrides or {}), **paths})

    given = {key: records for key, records in [("train", data), ("eval", eval_data)] if records is not None}
    config = loaded(dict.fromkeys(given, "records"))  # to learn where the cache and the run are
    if not given:
        return config
    record = read_record(output_folder(config)) if resumes else None
    earlier = record.given["data"] if record else {}
    return loaded({key: _as_file(records, cache_folder(config), earlier.get(key)) for key, records in given.items()})


@_command()
def train(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    data: Records = None,
    eval_data: Records = None,
    objective: Objective | None = None,
    optimizer: MakeOptimizer | None = None,
    callbacks: Sequence[Callback] = (),
    scores: Scores = (),
    rewards: Scores = (),
    tools: Tools = (),
) -> list[dict[str, Any]]:
    """Train or resume, and return the lines of `metrics.jsonl`. `data` may be a list, a data frame or a `Dataset`.

    `optimizer` makes an optax transformation from the learning rate. Each callback gets each line of metrics, and
    stops the run by returning True. `scores` are added to `eval.scores`, and `rewards` to `grpo.rewards`.
    `tools` are functions that GRPO's answers may call.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ConfigError("callbacks is a list of functions, each of which takes a line of metrics.")
    resolved = _config(config, overrides, data, eval_data, resumes=True)
    if not isinstance(config, Mapping) and "output" not in (overrides or {}):
        check_output_of(os.fspath(config), output_folder(resolved))
    train_command.train(
        resolved, Custom(objective, optimizer, callbacks, **_listed(scores=scores, rewards=rewards, tools=tools))
    )
    return read_metrics(output_folder(resolved))


@_command()
def evaluate(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    eval_data: Records = None,
    scores: Scores = (),
    rewards: Scores = (),
    tools: Tools = (),
) -> dict[str, Any]:
    """What `podtune eval --json` prints. `config` may be a run's folder; else its `model.source` is scored."""
    is_run = not isinstance(config, Mapping) and is_folder(epath.Path(os.path.expanduser(config)))
    load = evaluate_command.config_of_run if is_run else load_for_its_output
    return evaluate_command.evaluate(
        _config(config, overrides, None, eval_data, load=load),
        Custom(**_listed(scores=scores, rewards=rewards, tools=tools)),
    )


@_command()
def preview(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    data: Records = None,
    examples: int = 3,
    rewards: Scores = (),
    tools: Tools = (),
) -> None:
    """Print what is trained on."""
    preview_config(
        _config(config, overrides, data), Custom(**_listed(rewards=rewards, tools=tools)), examples, as_json=False
    )


@_command()
def plan(config: ConfigSource, overrides: Overrides = None, *, target: str | None = None) -> dict[str, Any]:
    """What `podtune plan --json` prints."""
    resolved = _config(config, overrides)
    if target is None:
        return plan_facts(plan_for(resolved, None))
    # Compiling for chips that are absent changes the state of JAX and libtpu, so it gets a process of its own.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(config_text(resolved, exclude_unset=True), file=file, flush=True)
        command = [sys.executable, "-P", "-m", "train", "plan", "--config", file.name, "--target", target, "--json"]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True
        )
    if done.returncode:
        raise (ConfigError if done.returncode == BAD_INPUT else TrainingError)(
            done.stderr.strip().removeprefix("Error: ")
        )
    return json.loads(done.stdout)


@_command()
def generate(
    source: str | os.PathLike[str],
    prompts: Sequence[str | list[dict[str, Any]]],
    *,
    tools: list[dict[str, Any]] | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    dtype: str = "auto",
    seed: int | None = None,
    samples: int = 1,
    log_probs: bool = False,
    attention: str = "auto",
) -> list[dict[str, Any]]:
    """`ids`, `message` and any `log_probs` for each sample of each prompt: a user's text, or a list of messages."""
    if isinstance(prompts, str):
        raise ConfigError("prompts is a list. Put the one prompt in brackets.")
    responder = Responder(
        os.fspath(source),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        dtype=dtype,
        seed=seed,
        system=system,
        samples=samples,
        log_probs=log_probs,
        attention=attention,
    )
    offered = read_tools(respelled_tools(tools)) or None
    chats = ([{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts)
    return responder.answer([Prompt(prompt_ids(responder.tokenizer, chat, tools), offered) for chat in chats])


@_command()
def load(
    source: str | os.PathLike[str],
    dtype: str = "float32",
    mesh: Mapping[str, int] | Mesh | None = None,
    attention: str = "auto",
) -> Decoder:
    """A Flax NNX module, for which `model(ids)` gives logits. `mesh` has sizes for the axes of `parallel.mesh`."""
    return load_model(open_model(os.fspath(source)), dtype, mesh_for(mesh), attention)


@_command()
def save(
    model: Decoder, dest: str | os.PathLike[str], to: str = "hf", *, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Write a model that `load` returned, with its source's tokenizer, as `convert` would."""
    convert_command.write_model(LiveModel(model), dest, to, dtype, overwrite)
