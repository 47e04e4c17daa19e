"""The Python API's `plan`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from train.commands.plan.forecast import plan_for
from train.commands.plan.ranking import rank_targets
from train.commands.plan.report import plan_facts
from train.config.load import ConfigSource, Overrides, as_source, config_text
from train.errors import BAD_INPUT, ConfigError, TrainingError
from train.hosts.process import api_call
from train.run.record import load_for_its_output


@api_call
def plan(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    target: str | Sequence[str] | None = None,
    prices: Mapping[str, float] | None = None,
) -> Any:
    """What `podtune plan --json` prints: a dict, or for a list of targets a list, with the best first.

    `prices` are for an hour of a chip or of an instance, as in `{"h100": 2.5, "p4d.24xlarge": 22}`.
    """
    if not isinstance(prices, Mapping | None):
        raise ConfigError('prices is a dict, such as {"h100": 2.5}.')
    resolved = load_for_its_output(as_source(config), overrides or {})
    priced = [f"{name}={price}" for name, price in (prices or {}).items()]
    if target is None:
        return plan_facts(plan_for(resolved, None, priced))
    if isinstance(target, list | tuple):
        return rank_targets(resolved, list(map(str, target)), priced).facts()
    if "," in (target := str(target)):
        return rank_targets(resolved, target.split(","), priced).facts()
    # Compiling for chips that are absent changes the state of JAX and libtpu, so it gets a process of its own.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(config_text(resolved, exclude_unset=True), file=file, flush=True)
        command = [sys.executable, "-P", "-m", "train", "plan", "--config", file.name, "--target", target, "--json"]
        command += [f"--price={price}" for price in priced]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True
        )
    if done.returncode:
        raise (ConfigError if done.returncode == BAD_INPUT else TrainingError)(
            done.stderr.strip().removeprefix("Error: ")
        )
    return json.loads(done.stdout)
