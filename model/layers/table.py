"""A matrix with a row for each token. `model.vocabulary` computes with it."""

import jax.numpy as jnp
from flax import nnx

from model import vocabulary
from model.dithering import dithered
from model.lora import Adapter
from model.ops.rounding import dither_key
from model.variables import Variables


class Table(nnx.Module):
    """The embedding or the head. Its rows are padded past the vocabulary, and an adapter may replace some of them."""

    def __init__(self, name: str, variables: Variables, adapter: Adapter) -> None:
        self.name, self.weight, self.rows = name, variables[name], variables.get(f"{name}_rows")
        self.token_ids = () if self.rows is None else adapter.token_ids

    def shard(self, dither_seed: int | None) -> vocabulary.TableShard:
        key = None if dither_seed is None else dither_key(dither_seed, self.name)
        rows_TD = jnp.zeros((0, self.weight.shape[1])) if self.rows is None else self.rows[...]
        ids_T = jnp.array(self.token_ids, jnp.int32)
        return vocabulary.TableShard(self.weight[...], ids_T, dithered(rows_TD, key, ids_T), key)
