"""A tokenizer with the user's added tokens, under which users' text never becomes a control token."""

import copy
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from overopt.base.errors import UserError
from overopt.base.sources import Source
from overopt.text.settings import Template, TokenizerSettings

_PRIVATE_PLANE = 0x100000


class Tokens(NamedTuple):
    ids: list[int]
    encoding: Any

    def first_past(self, position: int) -> int:
        """The index of the first token that holds text at or after this character."""
        return bisect_right(range(len(self.ids)), position, key=lambda index: self.encoding.token_to_chars(index)[1])


class Frame(NamedTuple):
    """The ids that a tokenizer adds around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int


class Vocabulary:
    """Control tokens inside users' text are disguised before a template is filled in: their first character is
    swapped for a private one. So in the finished text, the undisguised ones are exactly the template's.
    """

    def __init__(self, tokenizer: Any, new_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.new_ids = new_ids  # their embedding rows, where they exist, were never trained
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        self.is_encoder = tokenizer.cls_token is not None
        self.eos: str = tokenizer.eos_token or tokenizer.sep_token or ""  # encoders end with [SEP]
        self.eos_id: int | None = tokenizer.convert_tokens_to_ids(self.eos) if self.eos else None
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self.single_frame = self._frame("a")
        self.pair_frame = self._frame("a", "b")
        self._backend.post_processor = None  # it trims offsets, and the encoder adds the frame itself
        added = self._backend.get_added_tokens_decoder()
        self._controls = {index: token for index, token in added.items() if token.special}
        self._disguises = {token.content: _disguised(token.content) for token in self._controls.values()}
        self._originals = {disguise: text for text, disguise in self._disguises.items()}
        self.control_pattern = _any_of(list(self._disguises))
        self._disguise_pattern = _any_of(list(self._originals))

    @property
    def pad_id(self) -> int:
        """Any id serves where there is no pad token: padding is always masked, never recognised by its id."""
        candidates = (self.tokenizer.pad_token_id, self.eos_id, 0)
        return next(index for index in candidates if index is not None)

    def is_control(self, token_id: int) -> bool:
        return token_id in self._controls

    def disguise(self, text: str) -> str:
        return self.control_pattern.sub(lambda match: self._disguises[match[0]], text)

    def reveal(self, text: str) -> str:
        return self._disguise_pattern.sub(lambda match: self._originals[match[0]], text)

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [
            self._tokenize_disguised(text) if self._holds_disguise(text) else Tokens(encoding.ids, encoding)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def count(self, texts: Sequence[str]) -> list[int]:
        """The lengths that `tokenize` gives, without the cost of offsets."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [
            len(self._tokenize_disguised(text).ids) if self._holds_disguise(text) else len(encoding)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to `after`. Alone, SentencePiece would lose their leading space."""
        lead = list(after[-4:])
        before, whole = (self._backend.decode(part, False) for part in (lead, [*lead, *ids]))
        return whole[len(before) :] if whole.startswith(before) else self._backend.decode(list(ids), False)

    def _holds_disguise(self, text: str) -> bool:
        return not text.isascii() and self._disguise_pattern.search(text) is not None

    def _tokenize_disguised(self, text: str) -> Tokens:
        # The swap hands the disguises to the template's tokens and gives users their own characters back.
        swaps = self._disguises | self._originals
        backend, real_ids = self._literal_backend
        encoding = backend.encode(_any_of(list(swaps)).sub(lambda m: swaps[m[0]], text), add_special_tokens=False)
        unknown = self.tokenizer.unk_token_id
        # A Unigram model can still spell a control token from plain text, since it holds it as a piece.
        ids = [real_ids.get(i, unknown if i in self._controls and unknown is not None else i) for i in encoding.ids]
        return Tokens(ids, encoding)

    @cached_property
    def _literal_backend(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that reads control tokens as plain text and their disguises as tokens; and their real ids."""
        from tokenizers import AddedToken

        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        real_ids = {}
        for index, token in self._controls.items():
            disguise = self._disguises[token.content]
            backend.add_tokens([AddedToken(disguise, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
            real_ids[backend.token_to_id(disguise)] = index
        return backend, real_ids

    def _frame(self, *texts: str) -> Frame:
        encoding = self._backend.encode(*texts)
        parts: list[list[int]] = [[]]
        previous = None
        for token_id, segment in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if segment is None:
                parts[-1].append(token_id)
            elif segment != previous:
                parts.append([])
            previous = segment
        between = parts[1] if len(parts) == 3 else []
        return Frame(parts[0], between, parts[-1], encoding.type_ids[-1] if encoding.ids else 0)


def load_vocabulary(source: Source, settings: TokenizerSettings, template: Template) -> Vocabulary:
    from transformers import AddedToken, AutoTokenizer

    tokenizer = source.load(AutoTokenizer)
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(
            f"{source.setting}: {source.path} has no tokenizer that the `tokenizers` library can run.\n"
            f"Name one with {source.setting.replace('model.', 'tokenizer.')}=…"
        )
    known = set(tokenizer.get_vocab().values())
    named = settings.model_dump(include={"bos_token", "eos_token", "pad_token"}, exclude_none=True)
    tokenizer.add_special_tokens(named)
    written = " ".join(map(str, template.model_dump().values()))
    for token in settings.extra_tokens:
        # What the template writes is structure, which data must not forge. Other tokens are new words.
        is_control = token in written or token in tokenizer.all_special_tokens
        tokenizer.add_tokens([AddedToken(token, special=is_control, normalized=False)], special_tokens=is_control)
    return Vocabulary(tokenizer, sorted(set(tokenizer.get_vocab().values()) - known))


def _disguised(token: str) -> str:
    return chr(_PRIVATE_PLANE + ord(token[0]) % 0xFFFE) + token[1:]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
