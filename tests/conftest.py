import importlib.metadata
import os
import tempfile
import time
from pathlib import Path

import pytest

from tests.buckets import new_folder
from tests.emulators import emulating, point_at_emulators
from train.hosts.machine import collect_garbage_seldom

collect_garbage_seldom()

point_at_emulators()
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.update(JAX_NUM_CPU_DEVICES="8", TPU_SKIP_MDS_QUERY="1")
    # Tiny models spend their time compiling. Tests of real ones run in a process without this.
    quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
    quick += " --xla_cpu_parallel_codegen_split_count=1"
    older_emitters = " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", quick + older_emitters)

# One cache of tokens and programs for all workers and their subprocesses, apart from the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    CACHE = tempfile.TemporaryDirectory(prefix="podtune-tests-")
    os.environ["XDG_CACHE_HOME"] = CACHE.name
    # Compiled programs outlast a test run, since compiling them is most of its time. They are keyed on their content.
    programs = Path(__file__).parents[1] / ".pytest_cache/programs"
    programs.mkdir(parents=True, exist_ok=True)
    for program in programs.glob("*-cache"):
        if program.stat().st_mtime < time.time() - 3 * 24 * 3600:
            program.unlink(missing_ok=True)
    Path(CACHE.name, "podtune").mkdir()
    Path(CACHE.name, "podtune/programs").symlink_to(programs)

TIME_LIMITS = {"slow": 5400, "ci": 1800}  # in seconds, by marker
QUICK_TIME_LIMIT = 600
# A test may be skipped only for want of one of these. Any other skip fails, so that no test stops running unseen.
MAY_BE_MISSING = (
    "PODTUNE_TEST_DATA",
    "the cuda extra",
    "libtpu",
    "llama-server",
    "this copy's history",
    "the stand-in driver is compiled",
)


def pytest_collection_modifyitems(items):
    for item in items:
        limits = (seconds for marker, seconds in TIME_LIMITS.items() if item.get_closest_marker(marker))
        item.add_marker(pytest.mark.timeout(next(limits, QUICK_TIME_LIMIT)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not any(reason in str(report.longrepr) for reason in MAY_BE_MISSING):
        report.outcome, report.longrepr = "failed", f"This skip is not in MAY_BE_MISSING: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def kept_programs():
    from train.cache import cache_at
    from train.hosts.process import cache_programs

    cache_programs(cache_at() / "programs")


@pytest.fixture(scope="session", autouse=True)
def storage_libraries():
    from data.storage.files import configure_buckets

    configure_buckets()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and format samples."""
    if not (folder := os.environ.get("PODTUNE_TEST_DATA")):
        pytest.skip("PODTUNE_TEST_DATA does not name the folder of public test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def gs_emulator(tmp_path_factory):
    with emulating("gs", tmp_path_factory.mktemp("emulator")):
        yield


@pytest.fixture(scope="session")
def s3_emulator(tmp_path_factory):
    with emulating("s3", tmp_path_factory.mktemp("emulator")):
        yield


@pytest.fixture
def bucket(request):
    """An empty folder on an emulator on loopback: on gs://, unless the test names its stores with `on_stores`."""
    return new_folder(request, getattr(request, "param", "gs"))


@pytest.fixture(scope="session")
def visible_devices():
    """Runs in this process see one device, since each further one repeats the work. `eight_devices` shows all."""
    import jax

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: jax.local_devices()[:1])
        yield


@pytest.fixture
def eight_devices(visible_devices, monkeypatch):
    import jax

    monkeypatch.setattr(jax, "devices", jax.local_devices)
