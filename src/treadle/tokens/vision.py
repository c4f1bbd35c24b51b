"""What an image becomes for a vision-language model: a run of ids, and pixels."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from treadle.core.errors import ConfigError, ContextOverflow, ModelError, RequestError, describe
from treadle.core.images import open_image
from treadle.core.plugins import hint
from treadle.core.types import Picture

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Vision:
    """The processor loads with the first image, so text alone needs none of its dependencies."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        self._ids = lru_cache(256)(self._expansion)
        self._lock = threading.Lock()  # A group's episodes all come at once with one image.

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        return str(self.processor.image_token)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(self._model)
        except Exception as error:
            raise ModelError(
                f"model: cannot load the image processor of {self._model!r}: {describe(error)}"
            ) from error
        # transformers would go on without an option that it does not know.
        known = list(processor.image_processor.valid_kwargs.__annotations__)
        for name in self._options.keys() - known:
            raise ConfigError(f"template.images: there is no option {name}{hint(name, known)}")
        return processor

    def expand(
        self, ids: Sequence[int], urls: Sequence[str], room: int = 1 << 30
    ) -> tuple[list[int], list[Picture]]:
        """Puts each image's ids in the place of its placeholder."""
        placeholder = self.processor.tokenizer.convert_tokens_to_ids(self.token)
        places = [place for place, id_ in enumerate(ids) if id_ == placeholder]
        if len(places) != len(urls):
            raise RequestError(f"the prompt has {len(places)} placeholders for {len(urls)} images")
        expanded: list[int] = []
        pictures, done = [], 0
        for place, url in zip(places, urls, strict=True):
            expanded += ids[done:place]
            start, done = len(expanded), place + 1
            with self._lock:
                expanded += self._ids(url)
            pictures.append(Picture(url, start, len(expanded), placeholder))
            if len(expanded) > room:
                raise ContextOverflow(tokens=len(expanded) + len(ids) - done)
        return [*expanded, *ids[done:]], pictures

    def pixels(self, url: str) -> dict[str, Any]:
        """The tensors that the model's image encoder takes."""
        inputs = self._process(url, "pt")
        return {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}

    def _expansion(self, url: str) -> list[int]:
        return list(self._process(url, "np")["input_ids"][0].tolist())

    def _process(self, url: str, tensors: str) -> Any:
        processor = self.processor
        try:
            return processor(
                text=[self.token],
                images=[[open_image(url)]],
                add_special_tokens=False,
                return_tensors=tensors,
                **self._options,
            )
        except ValueError as error:  # Some refuse a sliver of an image.
            raise RequestError(f"the model cannot take this image: {describe(error)}") from error


def load_vision(model: str, tokenizer: Any, options: Mapping[str, Any]) -> Vision | None:
    """None for a text model. Otherwise gives `tokenizer` the template that shows images."""
    from transformers import PreTrainedConfig, ProcessorMixin

    if "vision_config" not in PreTrainedConfig.get_config_dict(model)[0]:
        return None
    template = ProcessorMixin.get_processor_dict(model)[0].get("chat_template")
    tokenizer.chat_template = template or tokenizer.chat_template
    return Vision(model, options)
