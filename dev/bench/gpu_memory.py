"""Peak GPU memory as the driver sees it, which is alike for any program: context, caches and workspaces count."""

import subprocess
import threading

QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def used_bytes() -> list[int]:
    """For each GPU. Empty if the driver does not tell."""
    try:
        lines = subprocess.run(QUERY, capture_output=True, text=True, check=True, timeout=30).stdout.split()
        return [int(mebibytes) << 20 for mebibytes in lines]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


class GpuMemoryWatch:
    """The most that any GPU's use rose inside the `with`. Both trainers keep what they allocate, so samples suffice."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._before = used_bytes()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> "GpuMemoryWatch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(0.25):
            for before, now in zip(self._before, used_bytes(), strict=False):
                self.peak_bytes = max(self.peak_bytes, now - before)
