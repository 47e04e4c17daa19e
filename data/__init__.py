"""From users' files to packed rows: files, messages, ids and targets, token cache, rows, batches."""

__all__: list[str] = []
