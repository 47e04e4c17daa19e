"""The calls of the Python API that read data by a configuration. That is a file, a recipe's name or a dict."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from etils import epath

from data.storage.files import is_folder
from train.answers.environments import Environments, Factories
from train.answers.tools import Tools
from train.commands import evaluate as evaluate_command
from train.commands import train as train_command
from train.commands.preview import preview_config
from train.config.load import ConfigSource, Overrides, as_source
from train.config.schema import Config
from train.errors import ConfigError
from train.hosts.process import api_call
from train.inputs.records import Records, as_file
from train.inputs.settings import cache_folder, output_folder
from train.objectives import Objective
from train.optimizer import MakeOptimizer
from train.run.custom import Callback, Custom
from train.run.measured import config_of_run
from train.run.metrics import read_metrics
from train.run.record import check_output_of, load_for_its_output, read_record

Scores = Sequence[str | Callable[..., Any]]  # as in `eval.scores`, or functions in the signature of TRL's rewards


def _custom(environment: Factories | None, **lists: Scores) -> dict[str, Any]:
    for name, given in lists.items():
        if not isinstance(given, list | tuple) or not all(callable(each) or isinstance(each, str) for each in given):
            raise ConfigError(f"{name} is a list of functions.")
    return {
        **lists,
        "environments": None if environment is None else Environments(environment, cast(Tools, lists["tools"])),
    }


def _config(
    source: ConfigSource,
    overrides: Overrides,
    data: Records | None = None,
    eval_data: Records | None = None,
    resumes: bool = False,
    load: Callable[[Any, Mapping[str, Any]], Config] = load_for_its_output,
) -> Config:
    def loaded(files: Mapping[str, str]) -> Config:
        paths = {f"data.{key}": path for key, path in files.items()}
        return load(as_source(source), {**(overrides or {}), **paths})

    given = {key: records for key, records in [("train", data), ("eval", eval_data)] if records is not None}
    config = loaded(dict.fromkeys(given, "records"))  # to learn where the cache and the run are
    if not given:
        return config
    record = read_record(output_folder(config)) if resumes else None
    earlier = record.given["data"] if record else {}
    return loaded({key: as_file(records, cache_folder(config), earlier.get(key)) for key, records in given.items()})


def _stand_in_prompts(source: ConfigSource, overrides: Overrides) -> Records | None:
    """Empty prompts for an environment to fill in, if the configuration names no data."""
    with contextlib.suppress(ConfigError):
        load_for_its_output(as_source(source), overrides or {})
        return None
    config = load_for_its_output(as_source(source), {**(overrides or {}), "data.train": "records"})
    if not config.run.steps:
        raise ConfigError("With no data, the environment makes the prompts, and they never end. Set run.steps.")
    return [{"prompt": [{"role": "user", "content": ""}]}] * (config.traits.prompts or 1)


@api_call
def train(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    data: Records | None = None,
    eval_data: Records | None = None,
    objective: Objective | None = None,
    optimizer: MakeOptimizer | None = None,
    callbacks: Sequence[Callback] = (),
    scores: Scores = (),
    rewards: Scores = (),
    tools: Tools = (),
    environment: Factories | None = None,
) -> list[dict[str, Any]]:
    """Train or resume, and return the lines of `metrics.jsonl`. `data` may be a list, a data frame or a `Dataset`.

    `optimizer` makes an optax transformation from the learning rate. Each callback gets each line of metrics, and
    stops the run by returning True. `scores` are added to `eval.scores`, and `rewards` to the method's.
    `tools` are functions that rewarded answers may call, and `environment` makes an object for each answer.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ConfigError("callbacks is a list of functions, each of which takes a line of metrics.")
    if environment is not None and data is None:
        data = _stand_in_prompts(config, overrides)
    resolved = _config(config, overrides, data, eval_data, resumes=True)
    if not isinstance(config, Mapping) and "output" not in (overrides or {}):
        check_output_of(os.fspath(config), resolved)
    train_command.train(
        resolved,
        Custom(objective, optimizer, callbacks, **_custom(environment, scores=scores, rewards=rewards, tools=tools)),
    )
    return read_metrics(output_folder(resolved))


@api_call
def evaluate(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    eval_data: Records | None = None,
    scores: Scores = (),
    rewards: Scores = (),
    tools: Tools = (),
    environment: Factories | None = None,
) -> dict[str, Any]:
    """What `podtune eval --json` prints. `config` may be a run's folder; else its `model.source` is scored."""
    is_run = not isinstance(config, Mapping) and is_folder(epath.Path(os.path.expanduser(config)))
    load = config_of_run if is_run else load_for_its_output
    return evaluate_command.evaluate(
        _config(config, overrides, None, eval_data, load=load),
        Custom(**_custom(environment, scores=scores, rewards=rewards, tools=tools)),
    )


@api_call
def preview(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    data: Records | None = None,
    examples: int = 3,
    rewards: Scores = (),
    tools: Tools = (),
    environment: Factories | None = None,
) -> None:
    """Print what is trained on."""
    custom = Custom(**_custom(environment, rewards=rewards, tools=tools))
    preview_config(_config(config, overrides, data), examples, as_json=False, custom=custom)
