"""A stored model's weights as a sampler reads them. They are loaded straight into its layout, so no copy is held."""

import jax
import numpy as np

from model.decoder import Decoder
from model.pretrained import load_decoder
from model.sharding import MeshShape, make_mesh
from model.vision.config import Tower
from train import console
from train.errors import ConfigError
from train.hosts.process import cache_programs
from train.image_encoder import ImageEncoder
from train.plan.chips import GIB
from train.plan.kernels import Trials, best_kernels
from train.plan.runtime import Runtime
from train.plan.sampling import Demand, SamplingPlan, plan_sampling
from train.serving.model import ServedModel


class StoredWeights:
    """A sampler's weights, planned to have the chips to themselves. They are loaded when they are first needed."""

    def __init__(self, served: ServedModel, runtime: Runtime, dtype: str, attention: str) -> None:
        self._served, self._hardware, self.chip = served, runtime.hardware, runtime.hardware.chip
        self.trials: Trials | None = Trials(runtime.cluster.all_gather_object)
        self._dtype = self.chip.fastest_dtype if dtype == "auto" else dtype
        self._kernels = best_kernels(attention, self._dtype, self.chip)
        self._loaded: dict[MeshShape, Decoder] = {}  # for the last mesh alone
        self._images: ImageEncoder | None = None

    @property
    def images(self) -> ImageEncoder | None:
        self._images = self._images or self._served.image_encoder(self._dtype)
        return self._images

    @property
    def tower(self) -> Tower | None:
        return self.images.tower if self.images else None

    def plan(self, demand: Demand) -> SamplingPlan:
        architecture = self._served.stored.architecture
        if plan := plan_sampling(architecture, architecture.weights, self._dtype, self._hardware, demand):
            return plan
        size = f"{architecture.parameters * np.dtype(self._dtype).itemsize / GIB:.1f} GiB in {self._dtype}"
        cache = f" and a cache of {demand.length:,} tokens" if demand.length > 1 else ""
        raise ConfigError(f"This model needs {size}{cache}, more than {self._hardware.name} has. Use a larger machine.")

    def decoder(self, plan: SamplingPlan) -> Decoder:
        if plan.mesh not in self._loaded:
            self._loaded.clear()  # a longer cache may need the weights split further, and both copies need not fit
            cache_programs(self._served.cache() / "programs")
            stored, mesh = self._served.stored, make_mesh(plan.mesh, jax.devices())
            stored.fetch()
            with console.working("loading the weights"):
                self._loaded[plan.mesh] = load_decoder(stored, self._dtype, mesh, self._kernels, only_samples=True)
        return self._loaded[plan.mesh]

    def decoder_to_compile(self, plan: SamplingPlan) -> Decoder:
        return self.decoder(plan)
