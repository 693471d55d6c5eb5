"""Asks a server about images, as its clients do."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.inputs import Conversation, Message
from harness.images.files import as_data_url
from harness.images.prompts import ImagePrompt
from harness.instances.server.answers import Step
from harness.instances.server.client import ServerClient

_TOKENS = 16


@dataclass(frozen=True)
class ServedAnswer:
    prompt_tokens: int | None
    steps: list[Step]
    pieces: list[str] | None  # the text around the images, where the server shows how it writes a conversation


def ask_server(client: ServerClient, prompts: Sequence[ImagePrompt]) -> dict[int, ServedAnswer]:
    return {number: _answer(client, prompt) for number, prompt in enumerate(prompts) if prompt.is_served}


def _answer(client: ServerClient, prompt: ImagePrompt) -> ServedAnswer:
    urls = map(as_data_url, prompt.images)

    def with_images(message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        own = [{"type": "image_url", "image_url": {"url": next(urls)}} if x["type"] == "image" else x for x in parts]
        return message | {"content": own}

    conversation = Conversation(list(map(with_images, prompt.messages)), prompt.options)
    answer = client.through(client.dialect.adding(**prompt.options)).chat(conversation.messages, _TOKENS)
    text, marker = client.render(conversation).text, client.dialect.image_marker
    pieces = marker.split(text) if text and marker else []
    return ServedAnswer(answer.prompt_tokens, answer.steps, pieces if len(pieces) == len(prompt.pieces) else None)
