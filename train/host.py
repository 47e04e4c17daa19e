"""This machine, before JAX starts: its accelerator, and its memory allocator."""

import os
import platform
import sys
from pathlib import Path

TPU_PCI_IDS = ("0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
# On a CPU each program allocates its working space and frees it, and faulting that in again, a page at a time,
# takes a sixth of the time. So large blocks get huge pages, and blocks under 32 MiB are kept for their next use.
ALLOCATOR = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}"


def extra_for_accelerator(root: Path = Path("/")) -> str | None:
    """The extra that drives this machine's accelerator, if it has one."""
    if (root / "dev/nvidiactl").exists():
        return "cuda"
    for device in root.glob("sys/bus/pci/devices/*/device"):
        if device.read_text().strip() in TPU_PCI_IDS and device.with_name("vendor").read_text().strip() == "0x1ae0":
            return "tpu"
    return None


def restart_with_huge_pages() -> None:
    """Replaces this process by the same command, since glibc reads these settings only when a process starts."""
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ and not extra_for_accelerator():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
