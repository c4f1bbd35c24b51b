"""Which tasks are held out, and in what order the rest are trained on."""

from collections.abc import Mapping, Sequence

from treadle.core.hashing import digest
from treadle.core.types import Split, Task


def split_tasks(
    tasks: Sequence[Task], seed: int, most: int, share: float, known: Mapping[str, Split]
) -> dict[str, Split]:
    """Fixed by the seed and the ids. Once a run has a split, tasks that are new to it train."""
    if known:
        return {task.id: known.get(task.id, "train") for task in tasks}
    count = min(most, max(int(len(tasks) * share), len(tasks) > 1))
    ranked = sorted((task.id for task in tasks), key=lambda name: digest(seed, "split", name))
    return {name: "eval" if rank < count else "train" for rank, name in enumerate(ranked)}


class TaskOrder:
    """Every task once an epoch, shuffled anew each time. A draw's number is all its state."""

    def __init__(self, names: Sequence[str], seed: int) -> None:
        self._names = list(names)
        self._seed = seed
        self._epoch: int | None = None

    def __getitem__(self, draw: int) -> str:
        epoch, place = divmod(draw, len(self._names))
        if epoch != self._epoch:
            self._names.sort(key=lambda name: digest(self._seed, epoch, name))
            self._epoch = epoch
        return self._names[place]
