"""`podtune preview`, from a configuration."""

import datetime

from train.config import Config
from train.console import warn
from train.job import open_source, prepare_job
from train.preview import preview


def preview_job(config: Config, examples: int | None, as_json: bool) -> None:
    stored, architecture = open_source(config, only_if_needed=config.tokenizer.source is not None)
    job = prepare_job(config, stored, architecture, datetime.date.today(), publish=True)
    preview(job.corpus, job.tokenizer, job.rows, examples=examples, as_json=as_json)
    for warning in job.warnings:
        warn(warning)
