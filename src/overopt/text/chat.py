"""Jinja chat templates, run in transformers' sandbox.

What a template writes around a text is found by rendering a stand-in in that text's place. So no template, and no
way of marking reasoning, has to be known by name.
"""

import datetime
import re
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from overopt.base.console import note
from overopt.base.errors import UserError, first_line
from overopt.data.reasoning import CLOSE, OPEN, split_reasoning, with_reasoning
from overopt.data.records import Message, Prompt, question
from overopt.text.rendering import Rendered, Span
from overopt.text.settings import Template
from overopt.text.vocabulary import Vocabulary

_DATE = "2024-07-26"  # what Llama's templates write where they can't ask for the day
_TRIAL = question("What is it?")
_STAND_IN = "\U000f0000answer\U000f0000"
_THOUGHT = "\U000f0000thought\U000f0000"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MASKED_CLOSE = "\U000f0000" + CLOSE[1:]  # many templates drop all that stands before the real one
_OPEN_BLOCK = re.compile(rf"{OPEN}\s*$")
_EMPTY_BLOCK = re.compile(rf"({OPEN}\s*)?{CLOSE}\s*$")


class _Reasoning(NamedTuple):
    """A template's own form: the cue less its last `retracted` characters, `opening`, the reasoning, `closing`."""

    retracted: int
    opening: str
    closing: str


class ChatRenderer:
    """For a policy, an answer continues the template's generation prompt, so that training reads what sampling
    does. For a scorer it stands where the template puts a finished turn. Neither loses the answer's reasoning.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary, for_scorer: bool, setting: str) -> None:
        self._vocabulary, self._for_scorer, self._setting = vocabulary, for_scorer, setting
        self._roles = {
            "system": "system",
            "user": template.user_role or "user",
            "assistant": template.assistant_role or "assistant",
        }
        if not (template.jinja or vocabulary.tokenizer.chat_template):
            raise UserError(
                f"{setting}=chat: this tokenizer has no chat template.\n"
                f"Give one with {setting}.file=FILE.jinja, or choose another template."
            )
        self._variables = template.arguments
        self._jinja = _on_day(vocabulary.tokenizer.get_chat_template(template.jinja), template.date or _DATE)
        if idle := [name for name in template.arguments if not re.search(rf"\b{re.escape(name)}\b", self._jinja)]:
            note(f"warning: no effect from {setting}.arguments.{idle[0]}: the chat template has no such variable.")
        # Multimodal templates may print only content that is a list of typed parts.
        self._takes_parts = False
        if not self._keeps_text():
            self._takes_parts = True
            self._takes_parts = self._keeps_text()
        self._trial_cue = self.cue(_TRIAL)
        self._opened = block[0] if (block := _OPEN_BLOCK.search(self._trial_cue)) else ""

    def whole(self, conversations: Sequence[Sequence[Message]]) -> list[str]:
        return self._apply([list(map(self._turn, messages)) for messages in conversations])

    def cue(self, prompt: Prompt) -> str:
        if self._has_generation_prompt:
            text = self._apply([list(map(self._turn, prompt))], add_generation_prompt=True)[0]
        else:  # the space belongs to the answer's first token
            text = self._outline(prompt, len(prompt)).partition(_STAND_IN)[0].rstrip(" ")
        self._check_nothing_is_lost(prompt, text)
        return text

    def answered(self, prompt: Prompt, answers: Sequence[str], every_turn: bool, sampled: bool) -> list[Rendered]:
        outline = self._outline(prompt, len(prompt))
        self._check_nothing_is_lost(prompt, outline)
        if _STAND_IN not in outline:
            raise self._leaves_out("assistant")
        earlier = [turn for turn, message in enumerate(prompt) if every_turn and message.role == "assistant"]
        needs_cue = not self._for_scorer or any(map(self._has_reasoning, answers))
        cue = self.cue(prompt) if needs_cue else ""
        return [self._answered(prompt, answer, outline, cue, earlier, sampled) for answer in answers]

    def as_answer(self, continuation: str) -> str:
        if (form := self._foreign_reasoning) is None:
            return self._opened + continuation
        if not form.retracted and continuation.startswith(form.opening):
            reasoning, closed, reply = continuation.removeprefix(form.opening).partition(form.closing.strip())
            return with_reasoning(reasoning, reply) if closed else f"{OPEN}\n{reasoning}"
        return continuation.removeprefix(self._plain_lead)

    def _answered(
        self, prompt: Prompt, answer: str, outline: str, cue: str, earlier: list[int], sampled: bool
    ) -> Rendered:
        lead, reply = self._parted(answer, cue, sampled and not self._for_scorer)
        messages = (*prompt, Message("assistant", reply.replace(CLOSE, _MASKED_CLOSE)))
        try:
            text = self._apply([[*map(self._turn, prompt), self._message(*messages[-1])]])[0]
        except UserError:
            if reply.strip():
                raise
            text = outline.replace(_STAND_IN, reply)  # Mistral's templates refuse an empty turn
        spans = [self._find(text, self._outline(messages, turn), last=False) for turn in earlier]
        start, end, marker_end = self._find(text, outline, last=True)
        if lead is None and self._for_scorer:
            lead = cue = text[:start]
        elif lead is None:
            lead = text[:start] if text.startswith(cue) else cue + self._plain_lead
        if spans and not lead.startswith(text[: spans[-1].marker_end]):
            raise self._misplaced(last=False)
        tail = text[end:]
        written = lead + text[start:end].replace(_MASKED_CLOSE, CLOSE)
        if marker_end == end and not self._for_scorer:  # a policy must learn to stop
            tail += self._vocabulary.eos
            marker_end = end + len(tail)
        start = len(commonprefix([cue, lead]))  # noqa: RUF071 (characters, not paths)
        return Rendered(written + tail, [*spans, Span(start, len(written), len(written) + marker_end - end)])

    def _parted(self, answer: str, cue: str, sampled: bool) -> tuple[str | None, str]:
        """All that stands before the reply, or None to leave that to the template; and the reply."""
        form, disguise = self._reasoning, self._vocabulary.disguise
        if self._opened and cue and not self._has_reasoning(answer) and disguise(CLOSE) in answer:
            answer = self._opened + answer  # logged by a tool that leaves the opening tag with the prompt
        if not self._has_reasoning(answer):
            lead = cue + self._plain_lead if self._foreign_reasoning else cue
            return (lead + answer, "") if sampled else (None, answer)
        if form and (self._foreign_reasoning or not sampled):
            plain = self._vocabulary.reveal(answer)
            reasoning, reply = map(disguise, split_reasoning(plain))
            if not reasoning:
                return None, reply
            closing = form.closing if CLOSE in plain else ""
            return cue[: len(cue) - form.retracted] + form.opening + reasoning + closing, reply
        answer = self._with_real_tags(answer)
        if self._opened:
            body = answer.partition(OPEN)[2]
            return cue + body.removeprefix(self._opened.removeprefix(OPEN)), ""
        if sampled:
            return cue + answer, ""
        return (_EMPTY_BLOCK.sub("", cue), answer) if _EMPTY_BLOCK.search(cue) else (None, answer)

    def _with_real_tags(self, answer: str) -> str:
        for tag in (OPEN, CLOSE):  # they may be control tokens
            answer = answer.replace(self._vocabulary.disguise(tag), tag, 1)
        return answer

    def _has_reasoning(self, answer: str) -> bool:
        return answer.lstrip().startswith((OPEN, self._vocabulary.disguise(OPEN)))

    @cached_property
    def _has_generation_prompt(self) -> bool:
        """Some templates need none, and some that were written for training alone lack it."""
        cue = self._apply([list(map(self._turn, _TRIAL))], add_generation_prompt=True)[0]
        head = self._outline(_TRIAL, 1).partition(_STAND_IN)[0]
        return cue != self.whole([_TRIAL])[0] or cue.rstrip() == head.rstrip()

    @cached_property
    def _reasoning(self) -> _Reasoning | None:
        """None if the template has no field for reasoning, or none that it prints."""
        reply = self._message("assistant", _STAND_IN) | dict.fromkeys(_REASONING_FIELDS, _THOUGHT)
        head, found, rest = self._apply([[*map(self._turn, _TRIAL), reply]])[0].partition(_THOUGHT)
        if not found or _STAND_IN not in rest:
            return None
        cue = self._apply([list(map(self._turn, _TRIAL))], add_generation_prompt=True)[0]
        shared = len(commonprefix([cue, head]))  # noqa: RUF071
        return _Reasoning(len(cue) - shared, head[shared:], rest.partition(_STAND_IN)[0])

    @property
    def _foreign_reasoning(self) -> _Reasoning | None:
        """A form that is no think block, such as gpt-oss's channels."""
        return self._reasoning if self._reasoning and CLOSE not in self._reasoning.closing else None

    @cached_property
    def _plain_lead(self) -> str:
        """What leads from the cue to a reply that has no reasoning."""
        head = self._outline(_TRIAL, 1).partition(_STAND_IN)[0]
        if head.startswith(self._trial_cue):
            return head.removeprefix(self._trial_cue)
        if not self._opened:
            return ""
        return self._reasoning.closing if self._reasoning else f"\n{CLOSE}\n\n"

    def _turn(self, message: Message) -> dict[str, Any]:
        """Whether an earlier answer's reasoning is shown is for the template to say."""
        if message.role != "assistant" or not self._has_reasoning(message.content):
            return self._message(*message)
        if not self._reasoning:
            return self._message("assistant", self._with_real_tags(message.content))
        reasoning, reply = map(self._vocabulary.disguise, split_reasoning(self._vocabulary.reveal(message.content)))
        return self._message("assistant", reply) | dict.fromkeys(_REASONING_FIELDS, reasoning)

    def _message(self, role: str, text: str, context: str = "") -> dict[str, Any]:
        text = f"{text}\n\n{context}" if context else text
        return {"role": self._roles[role], "content": [{"type": "text", "text": text}] if self._takes_parts else text}

    def _apply(self, chats: list[list[dict[str, Any]]], add_generation_prompt: bool = False) -> list[str]:
        try:
            return self._vocabulary.tokenizer.apply_chat_template(
                chats,
                chat_template=self._jinja,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"{self._setting}: the chat template failed: {first_line(error)}\n"
                "Mend the template or the conversation, or choose another template."
            ) from error

    def _keeps_text(self) -> bool:
        try:
            return self._outline(question(_STAND_IN), 1).count(_STAND_IN) >= 2
        except UserError:
            return False

    def _outline(self, messages: Sequence[Message], turn: int) -> str:
        """With a stand-in for the reply at this turn, which may be one past the end."""
        chat = list(map(self._turn, messages))
        chat[turn : turn + 1] = [(chat[turn] if turn < len(chat) else {}) | self._message("assistant", _STAND_IN)]
        return self._apply([chat])[0]

    def _find(self, text: str, outline: str, last: bool) -> Span:
        head, _, tail = outline.partition(_STAND_IN)
        fits = outline.count(_STAND_IN) == 1 and text.endswith(tail) and text.startswith(head.rstrip())
        if not fits and not self._for_scorer:  # a scorer has no loss, so a near miss does it no harm
            raise self._misplaced(last)
        end = len(text) - len(tail) if text.endswith(tail) else len(text)
        start = min(end, len(commonprefix([head, text])))  # noqa: RUF071
        # A token that also ends the reasoning can't be the one to stop on.
        closing = self._reasoning.closing if last and self._reasoning else ""
        markers = self._vocabulary.control_pattern.finditer(text, end)
        marker = next((each for each in markers if each[0] not in closing), None)
        if marker and (last or not text[end : marker.start()].strip()):
            return Span(start, end, marker.end())
        return Span(start, end, end)

    def _check_nothing_is_lost(self, prompt: Prompt, text: str) -> None:
        for message in [message for message in prompt if message.role == "system"] + [prompt[-1]]:
            if message.content.strip() in text:
                continue
            # The template may only have reworded it.
            changed = [turn._replace(content="?") if turn is message else turn for turn in prompt]
            if self._outline(changed, len(changed)) == self._outline(prompt, len(prompt)):
                raise self._leaves_out(message.role)

    def _leaves_out(self, role: str) -> UserError:
        return UserError(
            f"{self._setting}: the chat template leaves out the {role} message, so the model would never see it.\n"
            "Mend the template, or choose another."
        )

    def _misplaced(self, last: bool) -> UserError:
        return UserError(
            f"{self._setting}: the chat template drops an answer, repeats it or rewrites the text around it, "
            "so the loss can't be placed.\n"
            f"Give a plainer template with {self._setting}.file=FILE.jinja"
            + ("." if last else ", or train on final answers only with sft.turns=last.")
        )


def _on_day(jinja: str, date: str) -> str:
    """The template with `strftime_now` fixed to this day. It is a macro, since transformers passes no functions."""
    day = datetime.datetime.fromisoformat(date)
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBdeFHIjmMpSTwyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filled = "".join(f"|replace('{code}', '{value}')" for code, value in values.items())
    clock = "{% macro strftime_now(form) %}{{ form" + filled + " }}{% endmacro %}{{ '' }}"
    return clock + jinja if "strftime_now" in jinja else jinja
