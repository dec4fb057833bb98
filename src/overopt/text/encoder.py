"""The one encoder: every model input of every task is made here."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Self

from overopt.data.reasoning import reply_of
from overopt.data.records import Message, Prompt, question
from overopt.errors import UserError
from overopt.files import Row
from overopt.text.rendering import ChatRenderer, Rendered, Renderer, Span, TextRenderer
from overopt.text.settings import Template
from overopt.text.vocabulary import Tokens, Vocabulary


@dataclass(frozen=True, slots=True)
class Encoded:
    """`ids` is four runs: opening tokens (BOS, [CLS]), the prompt, the answer, closing tokens (EOS, [SEP]).

    `loss_mask` is 1 on the tokens that a policy learns to write. `text` is None once tokens were cut away.
    """

    ids: list[int]
    loss_mask: list[int]
    prompt_start: int
    prompt_end: int
    answer_start: int  # past `prompt_end` only where a separator stands between the two
    answer_end: int
    text: str | None = None

    def without(self, start: int, stop: int) -> Self:
        if stop <= start:
            return self

        def moved(mark: int) -> int:
            return mark - max(0, min(mark, stop) - start)

        return type(self)(
            self.ids[:start] + self.ids[stop:],
            self.loss_mask[:start] + self.loss_mask[stop:],
            moved(self.prompt_start),
            moved(self.prompt_end),
            moved(self.answer_start),
            moved(self.answer_end),
        )


class Encoder:
    """One model's template and tokenizer. `setting` is the template's key, for errors."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Template,
        *,
        context: int,
        for_scorer: bool,
        add_bos: bool | None = None,
        setting: str = "template",
        end_ids: Iterable[int] = (),
        hides_reasoning: bool = False,
    ) -> None:
        self.hides_reasoning = hides_reasoning
        self.vocabulary, self.template = vocabulary, template
        self.context, self.for_scorer = context, for_scorer
        self._renderer: Renderer = (
            ChatRenderer(template, vocabulary, for_scorer, setting)
            if template.kind == "chat"
            else TextRenderer(template, vocabulary, for_scorer)
        )
        self._frame = vocabulary.pair_frame if template.kind == "pair" else vocabulary.single_frame
        if template.kind == "chat":  # a chat template writes all of its own tokens
            self._frame = self._frame._replace(before=[], after=[])
        if not for_scorer:
            self._frame = self._frame._replace(after=[])
        if add_bos is not None:
            self._frame = self._frame._replace(before=[self._bos_id(setting)] if add_bos else [])
        if template.kind == "pair" and not (for_scorer and self._frame.between and vocabulary.is_encoder):
            choice = "template" if setting == "template" else f"template@{setting}"
            raise UserError(
                f"{setting}: `pair` is for cross-encoders, whose tokenizer separates two segments, and this model "
                f"isn't one.\nChoose the template it was trained with, such as {choice}=chat, qa or alpaca."
            )
        self.stop_ids = self._find_stop_ids(setting)
        self._further_ends = set() if for_scorer else {each for each in end_ids if 0 <= each < vocabulary.size}
        self._further_ends -= self.stop_ids
        self.stop_ids |= self._further_ends

    @property
    def identity(self) -> Row:
        """What changes a result beside the template and the tokenizer. Empty where format 1 read the same."""
        found = {"ends": sorted(self._further_ends), "hides_reasoning": self.hides_reasoning}
        return {name: value for name, value in found.items() if value}

    @cached_property
    def cue_length(self) -> int:
        """How many tokens the template writes between a question and its answer."""
        first, second = (encoded.ids[::-1] for encoded in self.prompts([question("2"), question("3")]))
        return sum(takewhile(bool, map(operator.eq, first, second)))

    def prompts(self, prompts: Sequence[Prompt]) -> list[Encoded]:
        """What sampling continues."""
        texts = [self._renderer.cue(self._disguised(prompt)) for prompt in prompts]
        return [
            self._assemble(Rendered(text, []), tokens)
            for text, tokens in zip(texts, self.vocabulary.tokenize(texts), strict=True)
        ]

    def answers(self, items: Sequence[tuple[Prompt, Sequence[str]]], every_turn: bool = False) -> list[list[Encoded]]:
        """Each prompt with each of its answers, whole. An empty prompt makes its answer plain text."""
        if self.hides_reasoning:
            items = [(prompt, list(map(reply_of, answers))) for prompt, answers in items]
        if self.template.kind == "pair":
            return self._as_segments(items)
        groups = [self._render(prompt, answers, every_turn) for prompt, answers in items]
        tokens = iter(self.vocabulary.tokenize([text for group in groups for text, _ in group]))
        return [_sharing_prompt([self._assemble(side, next(tokens)) for side in group]) for group in groups]

    def lengths(self, conversations: Sequence[Sequence[Message]]) -> list[int]:
        """Tokens in each conversation as the template writes it, with none added by the tokenizer.

        A lone assistant message is plain text.
        """
        disguised = [self._disguised(messages) for messages in conversations]
        spoken = [messages for messages in disguised if messages[0].role != "assistant"]
        rendered = iter(self._renderer.whole(spoken) if spoken else [])
        eos = self.vocabulary.eos
        texts = [first.content + eos if first.role == "assistant" else next(rendered) for first, *_ in disguised]
        return self.vocabulary.count(texts)

    def uncounted(self, prompt: Prompt, answer: str | None) -> int:
        """How many more tokens the model reads than `lengths` counts: BOS, or a chat's cue for the answer."""
        if answer is None:
            return len(self.prompts([prompt])[0].ids) - self.lengths([prompt])[0]
        whole = (*prompt, Message("assistant", answer))
        return len(self.answers([(prompt, [answer])])[0][0].ids) - self.lengths([whole])[0]

    def answer_text(self, prompt_ids: Sequence[int], answer_ids: Sequence[int]) -> str:
        """What a sampled answer says, without the token it stopped on."""
        finished = answer_ids[-1] in self.stop_ids
        return self.vocabulary.decode(answer_ids[:-1] if finished else answer_ids, after=prompt_ids)

    def type_ids(self, encoded: Encoded) -> list[int]:
        first = encoded.answer_start
        return [0] * first + [self._frame.second_type] * (len(encoded.ids) - first)

    def _disguised(self, messages: Sequence[Message]) -> Prompt:
        disguise = self.vocabulary.disguise
        return tuple(Message(role, disguise(text), context and disguise(context)) for role, text, context in messages)

    def _render(self, prompt: Prompt, answers: Sequence[str], every_turn: bool) -> list[Rendered]:
        answers = [self.vocabulary.disguise(answer) for answer in answers]
        if prompt:
            return self._renderer.answered(self._disguised(prompt), answers, every_turn)
        eos = self.vocabulary.eos
        return [Rendered(text + eos, [Span(0, len(text), len(text + eos))]) for text in answers]

    def _assemble(self, rendered: Rendered, tokens: Tokens) -> Encoded:
        ids, (before, _, after, _) = tokens.ids, self._frame
        mask = [0] * len(ids)
        answer_start = answer_end = len(ids)
        for span in rendered.spans:
            # A token that straddles the prompt and the answer belongs to the answer.
            start, answer_end, stop = map(tokens.first_past, span)
            mask[start:stop] = [1] * (stop - start)
            answer_start = min(answer_start, start)
        opening = len(before)
        if ids[:opening] == before:  # the template wrote it already
            before = []
        if after and ids[-len(after) :] == after:
            after = []
        if not opening and answer_start and ids[0] == self.vocabulary.tokenizer.bos_token_id:
            opening = 1
        shift = len(before)
        ids, mask = before + ids + after, [0] * shift + mask + [0] * len(after)
        mask[:1] = [0] * len(mask[:1])  # nothing precedes the first token to predict it from
        text = self._spelled(before) + self.vocabulary.reveal(rendered.text) + self._spelled(after)
        start = answer_start + shift
        return Encoded(ids, mask, min(opening, start), start, start, answer_end + shift, text)

    def _as_segments(self, items: Sequence[tuple[Prompt, Sequence[str]]]) -> list[list[Encoded]]:
        before, between, after, _ = self._frame
        groups = [
            [self._renderer.cue(self._disguised(prompt)), *map(self.vocabulary.disguise, answers)]
            for prompt, answers in items
        ]
        tokens = iter(self.vocabulary.tokenize([text for group in groups for text in group]))
        results = []
        for asked, *answers in groups:
            head = before + next(tokens).ids + between
            sides = []
            for answer in answers:
                body = next(tokens).ids
                mask = [0] * len(head) + [1] * len(body) + [0] * len(after)
                parts = (self._spelled(before), asked, self._spelled(between), answer, self._spelled(after))
                marks = (len(before), len(head) - len(between), len(head), len(head) + len(body))
                sides.append(Encoded(head + body + after, mask, *marks, self.vocabulary.reveal("".join(parts))))
            results.append(sides)
        return results

    def _spelled(self, ids: list[int]) -> str:
        return "".join(self.vocabulary.tokenizer.convert_ids_to_tokens(ids)) if ids else ""

    def _bos_id(self, setting: str) -> int:
        if (bos_id := self.vocabulary.tokenizer.bos_token_id) is None:
            key = setting.replace("template", "tokenizer")
            raise UserError(f"{key}.add_bos: this tokenizer has no BOS token. Name one with {key}.bos_token=…")
        return bos_id

    def _find_stop_ids(self, setting: str) -> frozenset[int]:
        """The template's end marker, and EOS. Encoding one example also tries the template before any work."""
        example = self.answers([(question("What is it?"), [" A trial."])])[0][0]
        if self.for_scorer:
            return frozenset()
        marker = [example.ids[i] for i in range(example.answer_end, len(example.ids)) if example.loss_mask[i]]
        stops = set(filter(self.vocabulary.is_control, marker))
        if self.vocabulary.eos_id is not None:
            stops.add(self.vocabulary.eos_id)
        if not stops:
            raise UserError("tokenizer: it has no EOS token to end an answer with. Set tokenizer.eos_token=…")
        if marker and marker[-1] not in stops:
            raise UserError(
                f"{setting}: its end marker {self.vocabulary.decode(marker)!r} is not one token of this tokenizer, "
                "so sampling could not stop on it.\nAdd it to tokenizer.extra_tokens, or choose another template."
            )
        return frozenset(stops)


def _sharing_prompt(sides: list[Encoded]) -> list[Encoded]:
    """Where one answer merges with the prompt's last token, that token belongs to every answer."""
    if len(sides) < 2:
        return sides
    shared = min(side.answer_start for side in sides)
    while any(side.ids[:shared] != sides[0].ids[:shared] for side in sides):
        shared -= 1
    results = []
    for side in sides:
        if extra := side.answer_start - shared:
            mask = side.loss_mask[:shared] + [1] * extra + side.loss_mask[side.answer_start :]
            start = min(side.prompt_start, shared)
            side = replace(side, loss_mask=mask, prompt_start=start, prompt_end=shared, answer_start=shared)
        results.append(side)
    return results
