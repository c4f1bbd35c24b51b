"""How messages become a prompt."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from treadle.core.settings import AnyCase, Settings
from treadle.tokens.tools import ALIASES, FORMATS

# These would replace the template, the conversation or the tokenizer's own tokens.
_RESERVED = re.compile(
    r"chat_template|conversations?|messages|documents|self|add_generation_prompt|padding|truncation"
    r"|continue_final_message|max_length|return_\w+|tokenize\w*|\w*tools|\w+_tokens?"
)


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if _RESERVED.fullmatch(name) or not name.isidentifier():
            raise ValueError(f"{name!r:.40} cannot be set")
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{name} should be text, a number, true or false")
    return options


class TemplateSettings(Settings):
    tool_format: Annotated[str, AnyCase] = "auto"
    """How the model writes tool calls. `auto` reads it off the chat template."""
    reasoning: Annotated[Literal["keep", "template"], AnyCase] = "keep"
    """`keep` leaves earlier reasoning in the context. `template` drops it where the chat template
    does, as at deployment, and starts a new trajectory each time."""
    corrections: int = Field(1, ge=0, le=8)
    """How often one call tells the model that its tool call is malformed, and samples again."""
    options: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking: false`."""
    images: dict[str, Any] = {}
    """Options for the model's image processor, such as `do_image_splitting: false`."""

    _check_options = field_validator("options")(check_options)

    @field_validator("tool_format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        name = ALIASES.get(name, name)
        if name != "auto" and name not in FORMATS:
            raise ValueError(f"should be auto or one of {', '.join(FORMATS)}")
        return name
