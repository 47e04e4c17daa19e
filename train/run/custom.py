"""What the Python API can add to a configuration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from data.text.tokenizer import Tokenizer
from train.answers.environments import Environments
from train.answers.functions import Loader, Score
from train.answers.rewards import Rewards, load_rewards
from train.answers.rollout_worker import RolloutWorker
from train.answers.tools import Tools, tool_schemas
from train.config.methods import REWARDED
from train.config.schema import Config
from train.config.values import seconds
from train.errors import ConfigError
from train.hosts.cluster import Cluster
from train.objectives import Objective, columns_read
from train.optimizer import MakeOptimizer

Callback = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Custom:
    objective: Objective | None = None
    optimizer: MakeOptimizer | None = None
    callbacks: Sequence[Callback] = ()
    scores: Sequence[str | Callable[..., Any]] = ()
    rewards: Sequence[str | Callable[..., Any]] = ()
    tools: Tools = ()
    environments: Environments | None = None
    is_in_sweep: bool = False  # which may stop the run, and gives advice for all of its runs at once

    @property
    def tool_schemas(self) -> tuple[dict[str, Any], ...]:
        """The tools that every prompt offers. Of several environments, the one with the most to say stands in."""
        offers = self.environments.schemas.values() if self.environments else [tool_schemas(self.tools)]
        return max(offers, key=lambda each: len(str(each)))

    def worker(self, config: Config, tokenizer: Tokenizer, cluster: Cluster) -> RolloutWorker:
        timeout = seconds(config.run.environment_timeout)
        return RolloutWorker(tokenizer, cluster, self.tools, self.environments, timeout, config.max_length)

    def functions(self, config: Config) -> tuple[list[Score], Rewards | None]:
        """The scores and the rewards, the configuration's among them."""
        if (self.tools or self.environments) and not config.traits.is_rewarded:
            raise ConfigError(f"{'tools' if self.tools else 'environments'} are for objective: {REWARDED}.")
        if self.objective and not config.traits.takes_objective:
            raise ConfigError(f"A custom objective cannot replace that of {config.objective}. Leave `objective` unset.")
        loader = Loader()
        scores = loader.scores("eval.scores", [*config.eval.scores, *self.scores])
        return scores, load_rewards(config, self.rewards, loader, self.environments)

    def columns(self, config: Config) -> tuple[str, ...]:
        """The names in `batch.columns` that the objective reads."""
        return columns_read(self.objective, config.row_length) if self.objective else ()


NOTHING_CUSTOM = Custom()
