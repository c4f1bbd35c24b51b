"""An agent that speaks the protocol of the Endless Terminals paper: a command between tags."""

import re

from treadle.agents.loop import Agent, remarks, user
from treadle.agents.settings import DONE
from treadle.core.types import Message, Reply
from treadle.tokens.reasoning import without_reasoning

MAX_OUTPUT = 50_000
"""Characters shown, from the start."""

_FINISH = f"<action>{DONE}</action>"
_REMINDER = f"That held no action. Reply with <command>...</command> or with {_FINISH}."
_COMMAND = re.compile(r"<command>(.*?)</command>", re.IGNORECASE | re.DOTALL)
_DONE = re.compile(rf"<action>\s*{DONE}\s*</action>", re.IGNORECASE)


class TaggedAgent(Agent):
    system_prompt = (
        "You are at a bash shell, where nobody can answer a prompt. End each reply with one "
        "command, written as <command>ls -l</command>. You will see its output. When the job is "
        f"finished and checked, reply: {_FINISH}"
    )
    farewell = _FINISH

    @classmethod
    def say(cls, command: str) -> str:
        return f"<command>{command}</command>"

    async def respond(self, reply: Reply) -> list[Message] | None:
        command = parse_command(reply)
        if command is None:
            return [user(_REMINDER)]
        if command.lower() == DONE:
            return None
        self.episode.metrics["commands"] += 1
        # The shell keeps half of its limit from the start, and a character may take four bytes.
        result = await self.shell.run(f"set -o pipefail; {command}", max_output=10 * MAX_OUTPUT)
        lines = [result.output[:MAX_OUTPUT].rstrip()]
        if len(result.output) > MAX_OUTPUT:
            lines.append(f"[only the first {MAX_OUTPUT} characters are shown]")
        output = "\n".join([*lines, *remarks(result)])
        verdict, code = ("failed", 1) if result.exit_code else ("succeeded", 0)
        return [user(f"Command {verdict}. Output: {output}\n\n(exit_code={code})")]


def parse_command(reply: Reply) -> str | None:
    """`done` if the reply says so anywhere outside its reasoning, else its last command."""
    text = without_reasoning(reply.text)
    if _DONE.search(text):
        return DONE
    commands: list[str] = _COMMAND.findall(text)
    return (commands[-1].strip() or None) if commands else None
