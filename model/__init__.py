"""The decoder, how it is sharded, and the formats that it is stored in."""

__all__: list[str] = []
