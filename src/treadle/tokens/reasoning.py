"""The tags in which models think aloud before they answer."""

TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
}


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that `text` starts with, and the rest. Unclosed, it runs to the end."""
    start = text.lstrip()
    for opener, closer in TAGS.items():
        if start.startswith(opener):
            reasoning, _, rest = start.removeprefix(opener).partition(closer)
            return reasoning.strip(), rest.lstrip()
    return "", text


def without_reasoning(text: str) -> str:
    """What is left to act on, even if the reasoning is unopened, unclosed or not at the start."""
    for opener, closer in TAGS.items():
        text = text.rpartition(closer)[2].partition(opener)[0]
    return text


def opened_by(prompt: str) -> str:
    """The tag that ends `prompt`, if the template starts the reasoning for the model."""
    return next((opener for opener in TAGS if prompt.rstrip().endswith(opener)), "")


def missing_closer(text: str) -> str:
    """The tag that would end the reasoning in which `text` stops, if it does."""
    start = text.lstrip()
    return next((c for o, c in TAGS.items() if start.startswith(o) and c not in start), "")
