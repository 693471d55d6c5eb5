"""Whether downloads and cached files fit on their disks."""

import shutil
from pathlib import Path

from harness.support import cache
from harness.support.spelling import size


def free_disk(folder: Path | None = None) -> int:
    """The free bytes on the disk that has the folder, or would have it. By default, the cache's."""
    return shutil.disk_usage(_existing(folder or cache.root())).free


def disk_shortfall(*, download: int, cached: int = 0) -> str:
    """Downloads go to the hub's cache and conversions to ours, which may be on another disk."""
    from huggingface_hub.constants import HF_HUB_CACHE

    hub, ours = Path(HF_HUB_CACHE).absolute(), cache.root()
    one_disk = _existing(hub).stat().st_dev == _existing(ours).stat().st_dev
    for folder, need in [(hub, download + cached)] if one_disk else [(hub, download), (ours, cached)]:
        if need > (free := free_disk(folder)):
            return f"It needs {size(need)} of disk at {folder}, and {size(free)} are free."
    return ""


def _existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
