"""A chat history that stays within the model's context."""

from tilewright.api.chat import Message
from tilewright.api.model import Model
from tilewright.engine.engine import ContextError


class Conversation:
    """A system message, which is always kept, and as many of the latest turns as fit."""

    def __init__(self, model: Model, system: str | None, max_new_tokens: int | None) -> None:
        self._model = model
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, str]] = []
        # An answer may take the whole context, so some limit on the room kept for it is needed.
        quarter = max(1, model.max_context // 4)
        self._answer_room = min(max_new_tokens or quarter, quarter)

    def messages(self, question: str) -> list[Message]:
        """The history, followed by `question`."""
        return self._messages(self._turns, question)

    def record(self, question: str, answer: str) -> None:
        self._turns.append((question, answer))

    def make_room(self, question: str) -> int:
        """Drop the oldest turns until `question` and an answer fit. Returns how many went.

        A question that is too long even alone will be refused, so nothing is dropped for it.
        """
        if not self._turns or not self._fits([], question, room=1):
            return 0
        before = len(self._turns)
        while self._turns and not self._fits(self._turns, question, self._answer_room):
            del self._turns[0]
        return before - len(self._turns)

    def _fits(self, turns: list[tuple[str, str]], question: str, room: int) -> bool:
        try:
            prompt = self._model.chat_prompt(self._messages(turns, question))
        except ContextError:
            return False
        return len(prompt) + room <= self._model.max_context

    def _messages(self, turns: list[tuple[str, str]], question: str) -> list[Message]:
        messages: list[Message] = [*self._opening]
        for asked, answered in turns:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        return [*messages, {"role": "user", "content": question}]
