"""Arrays of tokens in scratch files, for work that must see the whole input before it can write any of it."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from train_gpt_tools.data.shards import Tokens

FILE_BYTES = 1 << 28  # The last reading deletes each file behind it, so the disk need not hold everything twice.


class Spool:
    def __init__(self, folder: Path, arrays: Iterable[Tokens], dtype: str) -> None:
        self.tokens = 0
        self._dtype = np.dtype(dtype)
        self._paths: list[Path] = []
        remaining = iter(arrays)
        array = next(remaining, None)
        while array is not None:
            self._paths.append(folder / str(len(self._paths)))
            with self._paths[-1].open("wb") as file:
                while array is not None and file.tell() < FILE_BYTES:
                    file.write(len(array).to_bytes(8, "little") + array.astype(dtype, copy=False).tobytes())
                    self.tokens += len(array)
                    array = next(remaining, None)

    def read(self, for_the_last_time: bool = False) -> Iterator[Tokens]:
        for path in self._paths:
            with path.open("rb") as file:
                while length := file.read(8):
                    yield np.frombuffer(file.read(int.from_bytes(length, "little") * self._dtype.itemsize), self._dtype)
            if for_the_last_time:
                path.unlink()


@contextmanager
def spooled(arrays: Iterable[Tokens], folder: Path, dtype: str = "<u4") -> Iterator[Spool]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Spool(Path(scratch), arrays, dtype)
