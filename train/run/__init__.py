"""A run: how it is opened and planned, and its folder, with the record, lock, checkpoints, metrics and exports."""
