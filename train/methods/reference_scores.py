"""A reference model's log-probabilities: computed once and kept with the run, so that no second model is held."""

import hashlib
import io
import logging
import re
import time
import zipfile
from collections.abc import Callable

import numpy as np
from etils import epath

from data.rows.loader import RowSource
from data.rows.packing import Rows
from data.storage.files import write_whole
from train.batches import MicroBatches, one_pass
from train.console import show_count
from train.errors import Interrupted, warning_on_failure
from train.hosts.cluster import RESUME, Cluster
from train.learner import Evaluator

log = logging.getLogger(__name__)

FILE, VERSION = "reference.npz", 1
DIGEST_BYTES = 64
UNCOMMENTED_END = re.compile(rb"PK\x05\x06.{16}\x00\x00", re.DOTALL)  # a zip's last 22 bytes


SAVE_SECONDS = 300


class References:
    """For each pair of some data, its chosen and its rejected log-probability. NaN is not yet known."""

    def __init__(self, rows: RowSource) -> None:
        assert isinstance(rows, Rows), "only the token cache has pairs"
        self.rows = rows
        self.values = np.full((len(rows.examples), 2), np.nan, np.float32)

    def unknown_rows(self, end: int) -> range:
        """The rows before `end` that are still to be scored. Those of the first epoch hold every pair."""
        rows = range(min(end, self.rows.per_epoch))
        return rows[next((row for row in rows if np.isnan(self.values[self.rows.members(row)]).any()), len(rows)) :]

    def score(self, model: Evaluator, span: range, progress: Callable[[], None]) -> None:
        """Fills in the pairs of these rows."""
        numbers = MicroBatches(np.array([span.start, span.stop]), model.train_step, of_all_hosts=True)[0]
        evaluations = model.forward_tokens(one_pass(self.rows, model.train_step, span=span))
        for rows, found in zip(numbers, evaluations, strict=True):
            for row, sums_L in zip(rows[rows >= 0], found.by_sequence_BL[rows >= 0], strict=True):
                members = self.rows.members(int(row))
                self.values[members] = sums_L[: 2 * len(members)].reshape(-1, 2)
            progress()


def read_references(output: epath.Path, wanted: list[References], model: str | None) -> bool:
    """Take up what is stored for this data, and return False if the file is damaged.

    `model` identifies the reference; None accepts the run's own.
    """
    try:
        content = (output / FILE).read_bytes()
    except FileNotFoundError:
        return True
    try:
        stored = _verified_arrays(content)
        applies = stored["version"] == VERSION and model in (None, stored["model"].item())
    except Exception as error:  # a damaged zip raises many kinds, and no storage is touched here
        log.info("%s is damaged (%s), so its scores are not used.", output / FILE, error)
        return False
    for each in wanted if applies else ():
        each.values = stored.get(each.rows.examples.fingerprint, each.values)
    return True


def write_references(output: epath.Path, known: list[References], model: str) -> None:
    content = io.BytesIO()
    arrays = {each.rows.examples.fingerprint: each.values for each in known}
    np.savez(content, version=VERSION, model=model, allow_pickle=False, **arrays)
    with warning_on_failure("The reference scores could not be kept, so a resume will compute them again"):
        # A zip ends with the length of its comment, which here is a digest of all before it.
        write_whole(output / FILE, _with_checksum(content.getvalue()[:-2] + DIGEST_BYTES.to_bytes(2, "little")))


def _with_checksum(content: bytes) -> bytes:
    return content + hashlib.sha256(content).hexdigest().encode()


def _verified_arrays(content: bytes) -> dict[str, np.ndarray]:
    # The first release wrote no digest, which leaves the zip's own checksums. NumPy alone may not reach those.
    if content != _with_checksum(content[:-DIGEST_BYTES]) and not UNCOMMENTED_END.fullmatch(content[-22:]):
        raise ValueError("it does not match its digest")
    if member := zipfile.ZipFile(io.BytesIO(content)).testzip():
        raise ValueError(f"{member} does not match its checksum")
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def score_together(
    cluster: Cluster,
    model: Evaluator,
    wanted: dict[References, range],
    save: Callable[[], None],
    progress: Callable[[], None],
) -> None:
    """Score the wanted rows with the reference model.

    This can take hours, so what is known is saved now and then, and when a signal comes.
    """
    size, saved_at = 16 * model.train_step.shapes.batch.tokens.shape[0], time.monotonic()
    parts = [(each, rows[start : start + size]) for each, rows in wanted.items() for start in range(0, len(rows), size)]
    with cluster.deferring_signals():
        for number, (each, rows) in enumerate(parts, 1):
            each.score(model, rows, progress)
            show_count(f"{number / len(parts):.0%} done")
            (stop,) = cluster.any(cluster.signalled)
            if cluster.is_main and (stop or number == len(parts) or time.monotonic() > saved_at + SAVE_SECONDS):
                save()
                saved_at = time.monotonic()
            if stop:
                raise Interrupted(f"Interrupted. {RESUME}")
