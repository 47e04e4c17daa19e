"""Stored models: Hugging Face, Eole and orbax folders. Start at `source.open_model`."""
