"""What must stay flat: memory and time for a token as examples and updates grow, and compile time with depth.

The model is tiny, so that any overhead shows.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from tests.train.support import chats, column


def run(examples: int, updates: int, layers: int) -> str:
    import jax

    from train import api
    from train.methods.sft import StoredRows

    compiling, waiting, load = [], [], StoredRows.updates

    def timed(*arguments):
        batches = load(*arguments)
        while (started := time.perf_counter()) and (batch := next(batches, None)):
            waiting.append(time.perf_counter() - started)
            yield batch

    StoredRows.updates = timed
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, seconds, **_: compiling.append(seconds * name.endswith("backend_compile_duration"))
    )
    with tempfile.TemporaryDirectory() as folder:
        changes = {"output": f"{folder}/run", "cache": f"{folder}/cache", "data.eval": None, "export.formats": []}
        lines = api.train(
            "tiny.yaml",
            changes | {"run.steps": updates, "model.architecture.layers": layers, "batch.global_rows": 2},
            data=chats(examples),
        )
    each = statistics.median(line["seconds"] / line["tokens"] for line in lines)
    return (
        f"{examples:,} examples, {updates} updates, {layers} layers: {each * 1e6:.0f} us a token, "
        f"{lines[-1]['peak_memory_gib']:.2f} GiB, {sum(compiling):.1f} s compiling, "
        f"{statistics.mean(waiting) * 1e3:.2f} of {statistics.mean(column(lines, 'seconds')) * 1e3:.0f} ms "
        "an update waiting for data"
    )


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for case in [(2000, 50, 2), (20000, 50, 2), (2000, 500, 2), (2000, 10, 20)]:
            print(fresh.submit(run, *case).result(), flush=True)
