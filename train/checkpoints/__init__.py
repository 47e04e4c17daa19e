"""Saving and restoring a run, and choosing which of its checkpoints stay."""
