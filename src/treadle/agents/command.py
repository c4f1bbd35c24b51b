"""An agent whose every reply is one shell command."""

import re

from treadle.agents.loop import Agent, remarks, user
from treadle.agents.settings import COMMAND_PROMPT, DONE
from treadle.core.types import Message, Reply
from treadle.tokens.reasoning import without_reasoning

_REMINDER = f"That held no complete command. Reply with one command, or with: {DONE}"
_FENCED = re.compile(r"```(?:[\w+-]*[ \t]*\n)?(.*?)```", re.DOTALL)


class CommandAgent(Agent):
    system_prompt = COMMAND_PROMPT
    farewell = DONE

    @classmethod
    def say(cls, command: str) -> str:
        return command

    async def respond(self, reply: Reply) -> list[Message] | None:
        command = parse_command(reply)
        if command is None:
            return [user(_REMINDER)]
        if command.lower().rstrip(".!") == DONE:
            return None
        self.episode.metrics["commands"] += 1
        result = await self.shell.run(command)
        lines = [result.output.rstrip() or "(no output)"]
        if result.exit_code and not result.stopped:
            lines.append(f"[exit code {result.exit_code}]")
        return [user("\n".join([*lines, *remarks(result)]))]


def parse_command(reply: Reply) -> str | None:
    """The first code block, else the first line. Reasoning and half a command are never run."""
    text = without_reasoning(reply.text).lstrip()
    if block := _FENCED.search(text):
        command = block[1]
    else:
        command, newline, _ = text.partition("\n")
        if command.startswith("```") or (reply.finish_reason == "length" and not newline):
            return None
        if quoted := re.fullmatch(r"`([^`]+)`\s*", command):
            command = quoted[1]
    return command.strip().removeprefix("$ ") or None
