"""What a request looks like apart from the row's own text."""

import functools
import re
from typing import Any, NamedTuple

from pydantic import BaseModel


class Shape(NamedTuple):
    model: str
    embedding: bool = False
    output: type[BaseModel] | None = None
    max_tokens: int | None = None
    temperature: float | None = None

    @property
    def output_name(self) -> str:
        return self.output.__name__ if self.output else ""

    def probe(self) -> list[Any]:
        """The content of a tiny call. It does not ask for JSON, so that comes only from a server that enforces it."""
        question = "Reply with OK."
        return [question] if self.embedding else [{"role": "user", "content": question}]

    def body(self, content: list[Any]) -> dict[str, Any]:
        """The request for these messages, or for these texts to embed."""
        if self.embedding:
            return {"model": self.model, "input": content, "encoding_format": "float"}
        body: dict[str, Any] = {"model": self.model, "messages": content}
        if self.max_tokens is not None:
            body["max_tokens"] = self.max_tokens  # Ollama does not read max_completion_tokens
        if self.temperature is not None:
            body["temperature"] = self.temperature
        if self.output:
            body["response_format"] = _response_format(self.output)
        return body


@functools.lru_cache(512)
def json_schema(output: type[BaseModel]) -> dict[str, Any]:
    return output.model_json_schema()


@functools.lru_cache(512)
def _response_format(output: type[BaseModel]) -> dict[str, Any]:
    # The nested form is the only one that Ollama and llama.cpp read.
    name = re.sub(r"[^A-Za-z0-9_-]", "_", output.__name__)[:64]
    return {"type": "json_schema", "json_schema": {"name": name, "schema": json_schema(output)}}
