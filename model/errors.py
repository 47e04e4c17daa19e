class ModelError(Exception):
    """A model, or a setting of one, that cannot be used. The message names the cause and the remedy."""
