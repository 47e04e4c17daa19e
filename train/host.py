"""This machine, before JAX starts: its accelerator, and its memory allocator.

On a CPU each program allocates its working space and frees it, and faulting that in again takes a sixth of the
time. glibc can be told to keep it. But its per-thread cache then pins a few bytes at the end of the freed block,
the next one no longer fits there, and the heap grows. That cache can only be turned off when a process starts.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

TPU_PCI_IDS = ("0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
ONE_HEAP = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"
MOST_CORES = 32  # beyond it, threads would wait for the one heap
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def extra_for_accelerator(root: Path = Path("/")) -> str | None:
    """The extra that drives this machine's accelerator, if it has one."""
    if (root / "dev/nvidiactl").exists():
        return "cuda"
    for device in root.glob("sys/bus/pci/devices/*/device"):
        if device.read_text().strip() in TPU_PCI_IDS and device.with_name("vendor").read_text().strip() == "0x1ae0":
            return "tpu"
    return None


def restart_with_one_heap() -> None:
    """Replaces this process by the same command, if it is about to train on a CPU under glibc's defaults."""
    is_small = (os.cpu_count() or 1) <= MOST_CORES and not extra_for_accelerator()
    if is_small and platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": ONE_HEAP})


def keep_freed_memory() -> None:
    if os.environ.get("GLIBC_TUNABLES") == ONE_HEAP:
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
