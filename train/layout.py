from dataclasses import dataclass
from typing import Any

from model.kernels import Kernels
from model.sharding import MeshShape


@dataclass(frozen=True)
class Layout:
    """How an update is spread over the hardware. It changes speed and memory, never the result."""

    mesh: MeshShape
    micro_rows: int
    remat: str
    offload: str
    kernels: Kernels
    head_chunk: int
    mlp_pieces: int = 1

    @property
    def attention(self) -> str:
        return self.kernels.attention

    def micro_tokens(self, length: int) -> int:
        """On each chip."""
        return self.micro_rows * length // self.mesh.token_shards

    def offloads(self, what: str) -> bool:
        return self.offload in (what, "all")

    def settings(self) -> dict[str, Any]:
        """As the `parallel` section of a configuration."""
        return {"mesh": self.mesh.settings} | {
            name: getattr(self, name) for name in ("micro_rows", "remat", "offload", "attention")
        }

    def __str__(self) -> str:
        parts = [f"{self.mesh}, micro_rows {self.micro_rows}, remat {self.remat}, offload {self.offload}"]
        parts.append(f"attention {self.attention}")
        if self.kernels.unpacked_attention:
            parts.append("cuDNN for rows of one example")
        if self.mlp_pieces > 1:
            parts.append(f"the MLP in {self.mlp_pieces} pieces")
        return ", ".join(parts)
