"""The smallest environment. Train on it with `treadle train examples/reverse.yaml --run DIR`."""

import treadle

WORDS = ["on", "no", "it", "at", "to", "up", "be", "we", "so", "go", "am", "if", "is", "me", "or"]


class Reverse(treadle.Env):
    def tasks(self) -> list[treadle.Task]:
        return [treadle.Task(id=word, prompt=f"Spell '{word}' backwards.") for word in WORDS]

    async def run(self, task: treadle.Task, episode: treadle.Episode) -> float:
        reply = await episode.chat(task.prompt)
        return float(task.id[::-1] in reply.text)
