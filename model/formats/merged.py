"""A LoRA checkpoint as a whole model: its adapter is added to its base as each slice is read."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from etils import epath

from model.errors import ModelError
from model.formats import kept, orbax
from model.formats.expert_tensors import spans_by_part
from model.formats.fingerprint import fingerprint
from model.formats.settings import Settings
from model.formats.stored import Index, StoredModel, Weights, export_dtypes
from model.lora import TABLES, Adapter, lora_a_name
from model.ops.quantize import round_trip


class MergedModel(orbax.OrbaxModel):
    def __init__(self, path: epath.Path, description: Settings, open_model: Callable[..., StoredModel]) -> None:
        super().__init__(path, description, open_model)
        self.adapter: Adapter = description.get("adapter", Adapter)
        self.base = description.get("base", str)
        self.merge_into = description.get("merge_into", Literal["trained", "original"])
        self.base_fingerprint = description.get("base_fingerprint", str)
        self._base_locations = [self.base]
        if unknown := set(self.adapter.targets) - set(self.architecture.projections):
            raise description.error(f"adapter.targets has {min(unknown)}, which is no projection.")

    def locations(self) -> list[str]:
        return [self.folder, *self._base_locations]

    def trained(self) -> Weights:
        """The adapter's own arrays, which need no base."""
        return orbax.Arrays(epath.Path(self.pinned), self.adapter.weights(self.architecture))

    def fetch(self) -> None:
        self._trained = self.trained()
        remedy = self._moved_base
        try:
            self._base = self._open_model(self.base, max_positions=self.architecture.max_positions)
            if self._base.pinned == self.pinned:
                raise ModelError("It names itself as its base.")
            found = fingerprint(self._base, self.base_fingerprint)
            for earlier in kept.earlier_exports(self.base):  # its base's run may have been extended since
                if found != self.base_fingerprint:
                    self._base = self._open_model(earlier, max_positions=self.architecture.max_positions)
                    found = fingerprint(self._base, self.base_fingerprint)
        except ModelError as error:
            raise ModelError(f"{self.pinned} is an adapter, and its base cannot be read. {error}\n{remedy}") from error
        if found != self.base_fingerprint:
            raise ModelError(
                f"{self.base} is no longer the model that {self.pinned} was trained on: it was changed or "
                f"damaged. {remedy}"
            )
        self._base_locations = self._base.locations()
        self.dither_seeds = {**self._base.dither_seeds, **self.dither_seeds}
        added = set(range(self._base.architecture.vocab_size, self.architecture.vocab_size))
        tables = self.specs.keys() & set(TABLES) - set(self.adapter.also_train)
        if tables and (lost := added - set(self.adapter.token_ids)):
            raise ModelError(f"{self.pinned}: token {min(lost)} is in neither the base nor the adapter's token_ids.")
        self.dtypes = export_dtypes(self.specs, self.dtype)

    def parts(self) -> list[Weights]:
        """The base's and the adapter's arrays.

        These are not the merged weights, because the last bit of a matmul differs between machines.
        """
        return [*self._base.parts(), self._trained]

    def _read(self, name: str, index: Index) -> np.ndarray:
        if name in self._trained.specs:
            return self._trained.read(name, index)
        if name in self.architecture.projections:
            return self._projection(name, *index)
        if name in TABLES:
            return self._table(name, *index)
        return self._base.read(name, index)

    def _projection(self, name: str, layers: slice, outputs: slice, inputs: slice) -> np.ndarray:
        if self.adapter.quantize and self.merge_into == "trained":
            values = round_trip(self._base.read(name, (layers, outputs)), self.adapter.quantize)[..., inputs]
        else:
            values = self._base.read(name, (layers, outputs, inputs))
        if not (spec := self._trained.specs.get(f"{name}_lora_b")):
            return values
        merged = values.astype(np.float32)
        for merged_OI, layer in zip(merged, self.specs[name].layers[layers], strict=True):
            if layer in spec.layers:
                place = slice(spec.layers.index(layer), spec.layers.index(layer) + 1)
                b_OR = self._trained.read(f"{name}_lora_b", (place, outputs))[0] * np.float32(self.adapter.scale)
                for expert, _, own in spans_by_part(outputs, spec.shape[1] // (spec.experts or 1)):
                    ranks = slice(expert * self.adapter.rank, (expert + 1) * self.adapter.rank)
                    a_RI = self._trained.read(lora_a_name(self.architecture, name), (place, ranks, inputs))[0]
                    merged_OI[own] += b_OR[own] @ a_RI
        return merged

    def _table(self, name: str, tokens: slice, columns: slice) -> np.ndarray:
        held = self._base.read(name, (tokens, columns))
        places = {token: place for place, token in enumerate(self.adapter.token_ids)}
        trained = [token for token in places if tokens.start <= token < tokens.stop]
        if not trained:
            return held
        values = np.empty((tokens.stop - tokens.start, held.shape[1]), np.float32)
        values[: len(held)] = held
        rows = self._trained.read(f"{name}_rows", (slice(None), columns))
        values[np.subtract(trained, tokens.start)] = rows[[places[token] for token in trained]]
        return values
