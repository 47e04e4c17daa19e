"""`podtune cache`: what the cache holds, and emptying it."""

from train import cache
from train.console import inert


def show_cache(setting: str, clear: bool) -> None:
    folder = cache.cache_at(setting)
    print(inert(f"{folder}, of at most {cache.limit_bytes() / 2**30:g} GiB ({cache.LIMIT_VARIABLE})"))
    for kind in cache.KINDS:
        found = cache.items(folder, kind)
        for item in found if clear else ():
            cache.remove(item)
        print(f"  {kind}: {sum(item.size for item in found) / 2**20:,.1f} MiB{' removed' if clear and found else ''}")
