"""The two ways in which input can be wrong."""


class DataError(Exception):
    """Bad input that stops the run. The message names the place, the cause and the remedy."""


class BadExample(DataError):
    """A fault in one example, which `data.on_error: skip` may leave out. The caller adds file and line."""
