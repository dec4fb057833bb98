"""Messages in, text out: with the place of each answer, so that masks never come from guessing."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from overopt.data.records import Message, Prompt
from overopt.errors import UserError, first_line
from overopt.text.settings import Template
from overopt.text.vocabulary import Vocabulary

_STAND_IN = "\U000f0000answer\U000f0000"


class Span(NamedTuple):
    """Character positions: an answer is `text[start:end]`, and its end marker runs on to `marker_end`."""

    start: int
    end: int
    marker_end: int


class Rendered(NamedTuple):
    text: str
    spans: list[Span]


class Renderer(Protocol):
    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        """Each conversation as it stands, with no cue for a further answer."""

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool) -> list[Rendered]:
        """The prompt with each answer. With `every_turn`, earlier answers get spans too."""

    def cue(self, prompt: Prompt) -> str:
        """The text that sampling continues."""


class TextRenderer:
    """Templates made of format strings. Values are inserted in one pass, so braces in them stay text."""

    def __init__(self, template: Template, vocabulary: Vocabulary, for_scorer: bool) -> None:
        tokenizer = vocabulary.tokenizer
        self._template = template
        self._markers = {
            "bos": tokenizer.bos_token or "",
            "eos": vocabulary.eos,
            "user_role": template.user_role,
            "assistant_role": template.assistant_role,
        }
        end = template.scorer_end if for_scorer and template.scorer_end is not None else template.end
        self._end = self._fill(end)

    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        return [self._write(messages).text for messages in conversations]

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool) -> list[Rendered]:
        written = [self._write((*prompt, Message("assistant", answer))) for answer in answers]
        return [Rendered(text, spans if every_turn else spans[-1:]) for text, spans in written]

    def cue(self, prompt: Prompt) -> str:
        return self._write(prompt).text

    def _write(self, messages: Sequence[Message]) -> Rendered:
        template, text = self._template, ""
        spans: list[Span] = []
        for position, message in enumerate(messages, start=1):
            if message.role == "system":
                text += self._fill(template.system, system=message.content)
            elif message.role == "user":
                bare = template.followup if spans and template.followup else template.prompt
                form = template.prompt_with_input if message.context else bare
                text += self._fill(str(form), instruction=message.content, input=message.context)
                text += template.separator
            else:
                prefix = "" if message.content[:1].isspace() else template.answer_prefix
                answer = prefix + message.content
                marker = self._end if position == len(messages) else self._fill(template.turn_end)
                spans.append(Span(len(text), len(text) + len(answer), len(text) + len(answer + marker)))
                text += answer + marker
        return Rendered(text, spans)

    def _fill(self, form: str, **fields: str) -> str:
        return form.format(**self._markers, **fields)


class ChatRenderer:
    """Jinja templates, run in transformers' sandbox.

    An answer is found by rendering the same conversation with a stand-in in its place. That stays right when
    a template writes the last turn differently from the others.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary, for_scorer: bool, setting: str) -> None:
        self._vocabulary, self._for_scorer, self._setting = vocabulary, for_scorer, setting
        self._jinja = template.jinja
        self._roles = {
            "system": "system",
            "user": template.user_role or "user",
            "assistant": template.assistant_role or "assistant",
        }
        if not (self._jinja or vocabulary.tokenizer.chat_template):
            raise UserError(
                f"{setting}=chat: this tokenizer has no chat template.\n"
                f"Give one with {setting}.file=FILE.jinja, or choose another template."
            )

    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        chats = [
            [
                {"role": self._roles[role], "content": f"{text}\n\n{context}" if context else text}
                for role, text, context in turns
            ]
            for turns in conversations
        ]
        try:
            return self._vocabulary.tokenizer.apply_chat_template(chats, chat_template=self._jinja, tokenize=False)
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"{self._setting}: the chat template failed: {first_line(error)}\n"
                "Mend the template or the conversation, or choose another template."
            ) from error

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool) -> list[Rendered]:
        conversations = [(*prompt, Message("assistant", answer)) for answer in (_STAND_IN, *answers)]
        outline, *texts = self.whole(conversations)
        self._check_nothing_is_lost(prompt, outline)
        results = []
        for messages, text in zip(conversations[1:], texts, strict=True):
            turns = [turn for turn, message in enumerate(prompt) if every_turn and message.role == "assistant"]
            spans = [self._find(text, self._outline(messages, turn), last=False) for turn in turns]
            final = self._find(text, outline, last=True)
            if final.marker_end == final.end and not self._for_scorer:  # a policy must learn to stop
                text += self._vocabulary.eos
                final = final._replace(marker_end=len(text))
            results.append(Rendered(text, [*spans, final]))
        return results

    def cue(self, prompt: Prompt) -> str:
        text, spans = self.answered(prompt, [_STAND_IN], every_turn=False)[0]
        return text[: spans[-1].start].rstrip(" ")  # the space belongs to the answer's first token

    def _outline(self, messages: Sequence[Message], turn: int) -> str:
        return self.whole([(*messages[:turn], Message("assistant", _STAND_IN), *messages[turn + 1 :])])[0]

    def _find(self, text: str, outline: str, last: bool) -> Span:
        head, _, tail = outline.partition(_STAND_IN)
        fits = outline.count(_STAND_IN) == 1 and text.endswith(tail) and text.startswith(head.rstrip())
        if not fits and not self._for_scorer:  # a scorer has no loss, so a near miss does it no harm
            raise UserError(
                f"{self._setting}: the chat template drops an answer, repeats it or rewrites the text around it, "
                "so the loss can't be placed.\n"
                f"Give a plainer template with {self._setting}.file=FILE.jinja"
                + ("." if last else ", or train on final answers only with sft.turns=last.")
            )
        end = len(text) - len(tail) if text.endswith(tail) else len(text)
        start = min(end, len(os.path.commonprefix([head, text])))  # noqa: RUF071 (characters, not paths)
        marker = self._vocabulary.control_pattern.search(text, end)
        if marker and (last or not text[end : marker.start()].strip()):
            return Span(start, end, marker.end())
        return Span(start, end, end)

    def _check_nothing_is_lost(self, prompt: Prompt, outline: str) -> None:
        asked = [message for message in prompt if message.role == "system"] + [prompt[-1]]
        for message in (*asked, Message("assistant", _STAND_IN)):
            if message.content.strip() in outline:
                continue
            # The template may only have reworded it.
            changed = [turn._replace(content="?") if turn is message else turn for turn in prompt]
            if message.role == "assistant" or self._outline(changed, len(changed)) == outline:
                raise UserError(
                    f"{self._setting}: the chat template leaves out the {message.role} message, so the model "
                    "would never see it.\nMend the template, or choose another."
                )
