"""The one encoder: every model input of every task is made here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from overopt.base.errors import UserError
from overopt.base.files import Row
from overopt.data.reasoning import CLOSE, reply_of
from overopt.data.records import Message, Prompt, question
from overopt.text.chat import ChatRenderer
from overopt.text.rendering import Markers, Passage, Rendered, Renderer, Span, TextRenderer
from overopt.text.settings import Template
from overopt.text.vocabulary import Tokens, Vocabulary

_CHARACTERS_PER_TOKEN = 8  # a first guess, above that of most text


@dataclass(frozen=True, slots=True)
class Encoded:
    """`ids` is four runs: opening tokens (BOS, [CLS]), the prompt, the answer, closing tokens (EOS, [SEP]).

    `loss_mask` is 1 on the tokens that a policy learns to write. `text` is None once tokens were cut away.
    `turns` says where in the prompt the users' text stands; the rest is the template's markers. It has the passages
    of the system message, of each earlier exchange, and of the last question. It is empty where they aren't known.
    """

    ids: list[int]
    loss_mask: list[int]
    prompt_start: int
    prompt_end: int
    answer_start: int  # past `prompt_end` only where a separator stands between the two
    answer_end: int
    text: str | None = None
    turns: tuple[tuple[Passage, ...], ...] = ()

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
        self._markers = Markers(self._renderer)
        self._cached_ends_of = lru_cache(4)(self._ends_of)  # a scorer meets one prompt with many answers
        self.stop_ids = self._find_stop_ids(setting)
        self._further_ends = set() if for_scorer else {each for each in end_ids if 0 <= each < vocabulary.size}
        self._further_ends -= self.stop_ids
        self.stop_ids |= self._further_ends

    @property
    def identity(self) -> Row:
        """For keys: what changes a result beside the template and the tokenizer. Empty if it encodes as in format 1."""
        found: Row = {"ends": sorted(self._further_ends), "hides_reasoning": self.hides_reasoning}
        found["chat_version"] = 2 if self.template.kind == "chat" else None
        return {name: value for name, value in found.items() if value}

    def prompts(self, prompts: Sequence[Prompt], most: int | None = None) -> list[Encoded]:
        """What sampling continues. `most` is as for `answers`."""
        prompts = [self._short_prompt(prompt, most) for prompt in prompts]
        texts = [self._renderer.cue(self._disguised(prompt)) for prompt in prompts]
        return [
            self._assemble(prompt, Rendered(text, []), tokens)
            for prompt, text, tokens in zip(prompts, texts, self.vocabulary.tokenize(texts), strict=True)
        ]

    def answers(
        self,
        items: Sequence[tuple[Prompt, Sequence[str]]],
        every_turn: bool = False,
        sampled: bool = False,
        most: int | None = None,
    ) -> list[list[Encoded]]:
        """Each prompt with each of its answers. An empty prompt makes its answer plain text.

        The caller will keep `most` tokens at most, or the model's context, so a far longer turn loses its middle.
        """
        if self.hides_reasoning:
            items = [(prompt, list(map(reply_of, answers))) for prompt, answers in items]
        items = [
            (self._short_prompt(prompt, most), [self._short(text, most) if prompt else text for text in answers])
            for prompt, answers in items
        ]
        if self.template.kind == "pair":
            return self._as_segments(items)
        groups = [self._render(prompt, answers, every_turn, sampled) for prompt, answers in items]
        tokens = iter(self.vocabulary.tokenize([text for group in groups for text, _ in group]))
        return [
            _sharing_prompt([self._assemble(prompt, side, next(tokens)) for side in group])
            for (prompt, _), group in zip(items, groups, strict=True)
        ]

    def beginning(self, text: str, tokens: int) -> str:
        """As much of the text as its first so many tokens hold."""
        (found,) = self.vocabulary.tokenize([self.vocabulary.disguise(self._ends_of(text, tokens))])
        return text[: found.encoding.token_to_chars(tokens - 1)[1]] if len(found.ids) > tokens else text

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
        """What a sampled answer says, without the token that it stopped on."""
        return self.parted_at_stop(prompt_ids, answer_ids, ())[0]

    def parted_at_stop(
        self, prompt_ids: Sequence[int], answer_ids: Sequence[int], stop: Sequence[str]
    ) -> tuple[str, str]:
        """What a sampled answer says, and what it wrote from the first stop text on."""
        finished = answer_ids[-1] in self.stop_ids
        written = self.vocabulary.decode(answer_ids[:-1] if finished else answer_ids, after=prompt_ids)
        end = min((written.index(text) for text in stop if text in written), default=len(written))
        return self._renderer.as_answer(written[:end]), written[end:]

    def type_ids(self, encoded: Encoded) -> list[int]:
        first = encoded.answer_start
        return [0] * first + [self._frame.second_type] * (len(encoded.ids) - first)

    def _disguised(self, messages: Sequence[Message]) -> Prompt:
        disguise = self.vocabulary.disguise
        return tuple(Message(role, disguise(text), context and disguise(context)) for role, text, context in messages)

    def _short_prompt(self, prompt: Prompt, most: int | None) -> Prompt:
        return tuple(Message(role, self._short(text, most), self._short(more, most)) for role, text, more in prompt)

    def _short(self, text: str, most: int | None) -> str:
        tokens = min(most or self.context, self.context)
        if len(text) <= 2 * _CHARACTERS_PER_TOKEN * tokens:
            return text
        # The reasoning and the reply are shortened separately, so that the tag between them stays.
        return CLOSE.join(self._cached_ends_of(part, tokens) for part in text.split(CLOSE, 1))

    def _ends_of(self, text: str, tokens: int) -> str:
        """The text without its middle. Each end keeps clearly more than `tokens` tokens.

        Tokenizing a text of megabytes whole would take gigabytes of memory.
        """
        width = _CHARACTERS_PER_TOKEN * (tokens + 16)
        while 2 * width < len(text):
            ends = text[:width], text[-width:]
            if min(self.vocabulary.count(list(map(self.vocabulary.disguise, ends)))) > tokens + 16:
                return "".join(ends)
            width *= 2
        return text

    def _turns(self, prompt: Prompt, rendered: Rendered, tokens: Tokens, shift: int) -> tuple[tuple[Passage, ...], ...]:
        written = rendered.text[: rendered.spans[-1].start] if rendered.spans else rendered.text
        return tuple(
            tuple((tokens.first_past(start) + shift, tokens.first_past(stop) + shift) for start, stop in turn)
            for turn in self._markers.passages(prompt, written)
        )

    def _render(self, prompt: Prompt, answers: Sequence[str], every_turn: bool, sampled: bool) -> list[Rendered]:
        answers = [self.vocabulary.disguise(answer) for answer in answers]
        if prompt:
            return self._renderer.answered(self._disguised(prompt), answers, every_turn, sampled)
        eos = self.vocabulary.eos
        return [Rendered(text + eos, [Span(0, len(text), len(text + eos))]) for text in answers]

    def _assemble(self, prompt: Prompt, rendered: Rendered, tokens: Tokens) -> Encoded:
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
        turns = self._turns(prompt, rendered, tokens, shift) if prompt else ()
        return Encoded(ids, mask, min(opening, start), start, start, answer_end + shift, text, turns)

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
        stops = set(filter(self.vocabulary.is_control, marker[-1:] if self.template.kind == "chat" else marker))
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
    turns = tuple(tuple((min(start, shared), min(stop, shared)) for start, stop in turn) for turn in sides[0].turns)
    results = []
    for side in sides:
        if extra := side.answer_start - shared:
            mask = side.loss_mask[:shared] + [1] * extra + side.loss_mask[side.answer_start :]
            start = min(side.prompt_start, shared)
            side = replace(side, loss_mask=mask, prompt_start=start, prompt_end=shared, answer_start=shared)
        results.append(side if side.turns == turns else replace(side, turns=turns))
    return results
