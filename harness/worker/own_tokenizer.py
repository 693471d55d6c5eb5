"""What an engine gives so that an artifact's own tokenizer can be held to the reference's."""

from pathlib import Path


class OwnTokenizer:
    # None for what the artifact does not decide. An empty string where it should, and names none.
    chat_template: str | None = None
    start_token: str | None = None
    end_token: str | None = None
    hint = ""  # what in the artifact decides how text is cut

    def __init__(self, path: Path) -> None:
        """Raises `Unsupported` where the artifact has no tokenizer."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A special token that is spelled out in the text becomes that token."""
        raise NotImplementedError
