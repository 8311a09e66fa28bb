"""Token ids in, token ids or logits out."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from tilewright.engine.driver import Driver
from tilewright.engine.requests import Completion, Request, Scoring
from tilewright.engine.sampling import Floats, Sampling
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.step import Forward, run_step
from tilewright.errors import InputError, OutOfRangeError


class ContextError(InputError):
    """A prompt is longer than the model can attend to."""


class Engine:
    """Runs a forward function over a paged KV cache. Safe across threads and forks."""

    def __init__(
        self,
        forward: Forward,
        *,
        vocabulary: int,
        page_count: int,
        page_size: int,
        max_context: int,
        max_step_tokens: int = 256,
    ) -> None:
        self.forward, self.vocabulary = forward, vocabulary
        # No sequence may outgrow the pool: the scheduler relies on each one fitting alone.
        self.max_context = min(max_context, page_count * page_size)
        self._limit = "the context" if self.max_context == max_context else "kv_memory"
        self._driver = Driver(
            partial(Scheduler, page_count, page_size, max_step_tokens),
            partial(run_step, forward, page_size=page_size),
        )

    @property
    def pages_in_use(self) -> int:
        return self._driver.scheduler.pool.in_use

    def complete(
        self, prompts: Sequence[list[int]], samplings: Sequence[Sampling]
    ) -> list[list[int]]:
        """The new tokens of each prompt, with the end token if one was reached."""
        requests = [self.completion(*pair) for pair in zip(prompts, samplings, strict=True)]
        self._finish(requests)
        return [request.tokens[request.prompt_length :] for request in requests]

    def logits(self, tokens: list[int]) -> Floats:
        """The logits after each token, [tokens, vocabulary]."""
        self._check_prompt(tokens, room=0)
        request = Scoring(tokens, self.vocabulary)
        self._finish([request])
        return request.logits

    def completion(self, prompt: list[int], sampling: Sampling) -> Completion:
        """Check a prompt and make a request of it, for `run`."""
        self._check_prompt(prompt, room=1)
        if sampling.logit_bias:
            self.check_ids(list(sampling.logit_bias), "logit_bias")
        new_tokens = sampling.max_new_tokens
        wanted = self.max_context if new_tokens is None else len(prompt) + new_tokens
        return Completion(prompt, sampling, min(wanted, self.max_context))

    def run(self, requests: Sequence[Request]) -> Generator[int, None, None]:
        """Yield a request's index whenever it may have changed, until all have finished.

        A request that fails has its `error` set, and the others go on. Closing or dropping the
        generator cancels what is left and frees its pages.
        """
        return self._driver.run(requests)

    def check_ids(self, tokens: Sequence[int], source: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise OutOfRangeError(
                    f"{source} has token id {token}, "
                    f"outside the vocabulary of 0 to {self.vocabulary - 1}"
                )

    def _check_prompt(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) + room > self.max_context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, but {self._limit} holds {self.max_context}"
                + (", new tokens included" if room else "")
            )
        self.check_ids(tokens, "the prompt")

    def _finish(self, requests: Sequence[Request]) -> None:
        with closing(self.run(requests)) as changes:
            for index in changes:
                if error := requests[index].error:
                    raise error
