"""`api.load`: a stored model as a Flax module, with the kernels that training would use."""

from jax.sharding import Mesh

from model.decoder import Decoder
from model.errors import ModelError
from model.formats.stored import StoredModel
from model.kernels import Kernels
from model.pretrained import load_decoder
from train.hosts.cluster import exchange
from train.plan.hardware import present_hardware
from train.plan.kernels import PLAIN_ATTENTION, Trials, best_kernels, with_fallback

TRIED_TOKENS = 2048  # the caller's rows are not known yet


def load_model(stored: StoredModel, dtype: str, mesh: Mesh, attention: str) -> Decoder:
    if dtype not in ("bfloat16", "float32"):
        raise ModelError(f"dtype must be bfloat16 or float32, not {dtype}.")
    chip = present_hardware(list(mesh.devices.flat), host_bytes=0).chip
    trials = Trials(exchange) if mesh.is_multi_process else Trials()

    def tried(kernels: Kernels) -> Kernels:
        if kernels.attention not in PLAIN_ATTENTION:
            trials.of_rows(kernels, stored.architecture, dtype, TRIED_TOKENS, TRIED_TOKENS)
        return kernels

    kernels = with_fallback(best_kernels(attention, dtype, chip), (), dtype, chip, tried)
    return load_decoder(stored, dtype, mesh, kernels)
