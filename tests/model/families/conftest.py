from tests.train.conftest import config, inputs, settings, stop_at  # noqa: F401
