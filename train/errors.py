from data.errors import DataError
from model.errors import ModelError

BAD_INPUT, RUN_AGAIN = 2, 75  # exit statuses; 75 is sysexits.h's "temporary failure"


class ConfigError(Exception):
    """A configuration that cannot run. The message names the key, the cause and the remedy."""


class TrainingError(Exception):
    """A run that failed for a known reason, which a traceback would not help to find."""


class Interrupted(BaseException):
    """A signal or a lost host ended the run, and the same command resumes it."""


INPUT_ERRORS = (ConfigError, DataError, ModelError)
