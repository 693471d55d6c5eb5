"""Without the reference, a long answer is held to what the server gives in short pieces, as the golden has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from harness.checks.serving.asking import FEW_TOKENS, Asker
from harness.checks.serving.long_answers.asking import BEGINNINGS, TO_COPY, Load, among_others, room_for
from harness.checks.serving.long_answers.scores import Score, WrongToken
from harness.checks.serving.numbers import text_of
from harness.checks.serving.texts import RequestTexts
from harness.instances.server.answers import UNREADABLE, Answer, Step, Token
from harness.instances.server.connection import Refused
from harness.instances.server.dialect import Prompt

_REQUESTS_A_PIECE = 2  # at most, on average: a tie ends a piece early


@dataclass(frozen=True)
class InPieces:
    asked: int
    answer: Answer
    scored: int
    departures: list[tuple[int, Step]]  # where a piece began with another token than the long answer has

    def score(self, tie: float, known: RequestTexts) -> Score:
        wrong = []
        for at, step in self.departures:
            token, best = self.answer.steps[at].token, max(step.top.values())
            behind = best - step.top.get(token, min(step.top.values()))
            if behind > tie or (token not in step.top and behind > tie / 2):
                wrong.append(WrongToken(at, text_of(token, known), text_of(step.token, known), behind))
        return Score(tokens=self.answer.generated or len(self.answer.steps), scored=self.scored, wrong=wrong)


def in_pieces(asker: Asker, load: Load) -> InPieces:
    if not (asker.dialect.top and asker.dialect.completes):
        raise Refused(404, "the reference is not here, and the server does not list a completion's tokens")
    asked, tried = max(room_for(asker, load, 1), FEW_TOKENS), list[tuple[Prompt, Answer]]()
    for prompt in _prompts(asker):
        (answer,) = among_others(asker, [partial(asker.client.complete, prompt, asked)])
        tried.append((prompt, answer))
        if answer.steps and not answer.stopped:
            break
    prompt, answer = max(tried, key=lambda pair: len(pair[1].steps))
    if isinstance(prompt, str) and asker.dialect.takes_ids:
        raise Refused(404, "the reference is not here, and the server does not show a text's ids")
    tokens, at, departures = [step.token for step in answer.steps], 0, []
    for _ in range(_REQUESTS_A_PIECE * asked // FEW_TOKENS):
        if at >= len(tokens) or UNREADABLE in str(tokens[max(at - 1, 0)]):
            break
        piece = asker.client.complete(_continued(prompt, tokens[:at]), min(FEW_TOKENS, len(tokens) - at))
        if not piece.steps or (answer.prompt_tokens and piece.prompt_tokens != answer.prompt_tokens + at):
            break  # it has cut the text into other tokens
        same = next((n for n, step in enumerate(piece.steps) if step.token != tokens[at + n]), len(piece.steps))
        if same < len(piece.steps) and piece.steps[same].top:
            departures.append((at + same, piece.steps[same]))
            same += 1
        at += max(same, 1)
    return InPieces(asked, answer, at, departures)


def _prompts(asker: Asker) -> Iterator[Prompt]:
    """The model may end its answer to some of them early."""
    for text in () if asker.golden.is_seeded else (*BEGINNINGS, TO_COPY):
        yield (asker.client.tokenize(text) if asker.dialect.takes_ids else None) or text
    yield from (entry.prompt for entry in asker.golden.group("random") if asker.dialect.takes_ids)


def _continued(prompt: Prompt, tokens: list[Token]) -> Prompt:
    return prompt + "".join(map(str, tokens)) if isinstance(prompt, str) else [*prompt, *map(int, tokens)]
