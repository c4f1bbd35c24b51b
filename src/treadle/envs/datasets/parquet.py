"""Rows in Parquet. Only a page of each wanted column is in memory, however large a row group."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, describe
from treadle.envs.datasets.table import Row, Table

_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 256


class Parquet(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open(str(path)) as file:
            self.columns = file.schema_arrow.names
            self._footer = file.metadata
        self._groups = [self._footer.row_group(n) for n in range(self._footer.num_row_groups)]
        self._starts: list[int] = [0, *accumulate(group.num_rows for group in self._groups)]

    def __len__(self) -> int:
        return self._starts[-1]

    def scan(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._open(str(self.path)) as file:
            for group in range(len(self._groups)):
                for batch in self._batches(file, group, columns):
                    yield from batch.to_pylist()

    def read(self, index: int, columns: Sequence[str]) -> Row:
        group = bisect_right(self._starts, index) - 1
        ahead = index - self._starts[group]
        with self._open(self.where(index)) as file:
            if not file.metadata.equals(self._footer):
                raise ConfigError(f"{self.where(index)}: the file has changed since it was opened")
            # Parquet cannot seek within a row group, so the rows before are read and dropped.
            for batch in self._batches(file, group, columns):
                if ahead < len(batch):
                    return dict(batch.slice(ahead, 1).to_pylist()[0])
                ahead -= len(batch)
        raise ConfigError(f"{self.where(index)} is missing from its row group")

    def _batches(self, file: Any, group: int, columns: Sequence[str]) -> Any:
        about = self._groups[group]
        rows = _BATCH_BYTES * about.num_rows // max(about.total_byte_size, 1)
        present = [name for name in columns if name in self.columns]
        return file.iter_batches(min(max(rows, 1), _BATCH_ROWS), [group], present, False)

    @contextmanager
    def _open(self, where: str) -> Iterator[Any]:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError as error:
            raise ConfigError(
                f"{self.path} needs the package pyarrow: install the extra `datasets`"
            ) from error
        try:
            with parquet.ParquetFile(
                self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False
            ) as file:
                yield file
        except (ArrowException, OSError, ValueError) as error:
            raise ConfigError(f"{where} cannot be read as Parquet: {describe(error)}") from error
