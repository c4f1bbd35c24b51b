"""Which of a run's episodes and posted sequences are exported."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from treadle.exports.entry import Entry, Played, played, posted
from treadle.exports.options import Options
from treadle.store.reader import Reader


@dataclass(frozen=True)
class Selection:
    run: Reader
    split: str
    min_reward: float | None
    options: Options

    def entries(self) -> Iterator[Entry]:
        """Episodes in the order that they began, then posted sequences in that of their arrival."""
        run, options = self.run, self.options

        @lru_cache(1024)  # Groups that were collected together are interleaved.
        def kept(group: int) -> set[int]:
            return {entry.id for entry in self.choose(played(run, group))}

        compares = options.top or options.max_tokens or options.margin is not None
        for entry in map(Played.of, run.usable_episodes()):
            if entry.group is None or not compares:
                yield from self.choose([entry])
            elif entry.id in kept(entry.group):
                yield entry
        for group in run.posted_groups():
            yield from self.choose(posted(run, group))

    def groups(self) -> Iterator[tuple[list[Entry], list[Entry]]]:
        """Each group of which any is chosen: those, and all of it."""
        outside = set(self.run.posted_groups())
        for group in dict.fromkeys(entry.group for entry in self.entries()):
            if group is not None:
                entries = (posted if group in outside else played)(self.run, group)
                yield self.choose(entries), entries

    def choose(self, group: list[Entry]) -> list[Entry]:
        """In their own order, or with `top` the best first."""
        top, longest = self.options.top, self.options.max_tokens
        if longest and any(len(p.tokens) > longest for entry in group for p in entry.paths()):
            return []
        worst = min((entry.rank for entry in group), default=0)
        chosen = [e for e in group if self._admits(e) and self.apart(e.rank, worst)]
        return best_first(chosen)[:top] if top else chosen

    def apart(self, better: float, worse: float) -> bool:
        return self.options.margin is None or better - worse > self.options.margin

    def _admits(self, entry: Entry) -> bool:
        if self.split not in ("all", entry.split) or (self.options.positive and entry.rank <= 0):
            return False
        least = self.min_reward
        return least is None or (entry.reward is not None and entry.reward >= least)


def best_first(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.rank, reverse=True)
