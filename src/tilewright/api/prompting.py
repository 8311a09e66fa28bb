"""How the commands put a prompt to a model: through its chat template, if it has one."""

from typing import Any, NamedTuple

from tilewright.api.chat import checked_messages
from tilewright.api.model import Model
from tilewright.errors import InputError


class Prompting(NamedTuple):
    raw: bool = False  # no template, even if there is one
    system: str | None = None

    def check(self, model: Model | None = None) -> None:
        if self.system is not None and self.raw:
            raise InputError("--system needs the chat template, which --raw skips")
        if self.system is not None and model and not model.has_chat_template:
            raise InputError(f"--system needs a chat template, and {model.name} has none")

    def messages(self, model: Model, prompt: Any) -> list[Any] | None:
        """What to pass to `chat`, from a text or from messages. None means to use `generate`."""
        if prompt == "":
            raise InputError("the prompt is empty")
        if isinstance(prompt, str) and model.has_chat_template and not self.raw:
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
            return None
        if not model.has_chat_template:
            raise InputError(f"messages need a chat template, and {model.name} has none")
        if self.raw:
            raise InputError("messages need the chat template, which --raw skips")
        if self.system is None or prompt[0].get("role") == "system":
            return prompt
        return [{"role": "system", "content": self.system}, *checked_messages(prompt)]
