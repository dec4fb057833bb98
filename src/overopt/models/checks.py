"""At load time, each fast path is tried on a few tokens, against the model's own forward pass on each row alone."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from overopt.base import ranks, seeds
from overopt.base.console import note
from overopt.base.errors import UserError, first_line, is_out_of_memory
from overopt.models import rope
from overopt.models.batches import attention_mask, padded
from overopt.models.caches import FastPath, Uncached, accepts_cache, allow, has_common_cache, may_pad_left
from overopt.models.decoding import Continuation, advance, complete
from overopt.models.loading import device
from overopt.models.roles import Role
from overopt.models.slots import PACES, Slots
from overopt.text.encoder import Encoded

_PROMPTS, _ANSWERS = (7, 7, 3), (1, 4, 2)  # tokens in each row; the first two have one prompt
_WINDOW = 3  # tokens, in place of a sliding window that these rows would never fill
_TOLERANCE = 2e-5  # of the largest value
# A larger error still counts as rounding if it is within _MARGIN times the change that a relative noise of _NUDGE in
# the embeddings causes, in one of _NUDGES tries.
_NUDGE, _NUDGES, _MARGIN = 1e-6, 4, 20


class _Checked(NamedTuple):
    exact: frozenset[FastPath]
    width: int | None  # of the model's own results


_verdicts: dict[tuple[Any, ...], _Checked] = {}  # a run loads a model several times


class _Trial:
    """The fast paths found exact so far, and the results by which the next is judged."""

    def __init__(self, model: Any, own: Callable[[], Tensor]) -> None:
        self.model, self._own = model, own
        self.exact: set[FastPath] = set()
        self._rounding = cache(self._nudged)
        with _plain_attention(model):
            self.wanted = own()
        self.is_finite = bool(self.wanted.isfinite().all())

    def add(self, path: FastPath, fast: Callable[[], Tensor]) -> bool:
        """Keep `path` if `fast`, which runs with it allowed, gives the model's own results."""
        allow(self.model, self.exact | {path})
        if is_exact := self.agrees(fast):
            self.exact.add(path)
        allow(self.model, self.exact)
        return is_exact

    def add_layout(self, path: FastPath, fast: Callable[[], Tensor]) -> bool:
        """A layout takes the place of the model's masks, so it must also follow a sliding window."""
        # Llama 4 scales late tokens by their place in the pass, and not by their position ids.
        counts_places = getattr(self.model.config.get_text_config(decoder=True), "attn_temperature_tuning", False)
        if counts_places or not self.add(path, fast):
            return False
        with _narrow_windows(self.model) as has_windows:
            if has_windows and not _Trial(self.model, self._own).agrees(fast):
                self.exact.remove(path)
        allow(self.model, self.exact)
        return path in self.exact

    def agrees(self, fast: Callable[[], Tensor], wanted: Tensor | None = None) -> bool:
        if not self.is_finite:  # nothing can be compared, and its first use will stop the run
            return True
        wanted = self.wanted if wanted is None else wanted
        try:
            error = float((fast().view(wanted.shape) - wanted).abs().max())
        except Exception as failure:  # a model may object to a fast path in any way
            _reraise_out_of_memory(failure)
            return False
        if error <= _TOLERANCE * wanted.abs().max():
            return True
        return wanted is self.wanted and any(error <= _MARGIN * self._rounding(n) for n in range(_NUDGES))

    def _nudged(self, number: int) -> float:
        """How far rounding moves this model's results, which for Pythia is a hundred times as far as for others."""

        def nudge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            noise = seeds.generator("nudge", number).standard_normal(embedded.shape, dtype="float32")
            return embedded * (1 + _NUDGE * torch.from_numpy(noise).to(embedded.device))

        with ExitStack() as stack:
            stack.enter_context(_plain_attention(self.model))
            for table in self.model.modules():
                if isinstance(table, nn.Embedding):
                    stack.enter_context(table.register_forward_hook(nudge))
            return float((self._own() - self.wanted).abs().max())


def check_policy(policy: Any, role: Role) -> None:
    """`policy` is a `Policy` at temperature 1."""
    model, size = policy.model, policy.vocabulary_size
    rows = _rows(role, Encoded([], [], 0, 0, 0, 0))

    def own() -> Tensor:
        found = []
        for row in rows:
            logits = model(
                input_ids=padded([row.ids]), attention_mask=attention_mask([row.ids]), use_cache=False
            ).logits
            found.append(logits[0, row.answer_start - 1 : -1, :size].float().log_softmax(-1))
        return torch.cat(found)

    predicted = partial(policy.distributions, rows)

    def in_slots() -> Tensor:
        return _stepped(model, rows)[:, :size].float().log_softmax(-1)

    def sampled(new_cache: Callable[[], Any], *groups: Sequence[Encoded]) -> Tensor:
        pad_id = role.encoder.vocabulary.pad_id
        logits = [each for group in groups for each in _decoded(model, group, pad_id, new_cache())]
        return torch.stack(logits)[:, :size].float().log_softmax(-1)

    def find(trial: _Trial) -> None:
        cached, by_prompt = partial(DynamicCache, config=model.config), (rows[:2], rows[2:])
        if not rope.mixes_rows(model):
            trial.add(FastPath.PADDING, predicted)
        trial.add(FastPath.ANSWER_POSITIONS, predicted)
        if {FastPath.PADDING, FastPath.ANSWER_POSITIONS} <= trial.exact:
            states = policy(rows).states
            allow(model, trial.exact | {FastPath.STATES})
            if trial.agrees(lambda: policy.states(rows), states):
                trial.exact.add(FastPath.STATES)
        if FastPath.ANSWER_POSITIONS in trial.exact and type(model.get_output_embeddings()) is nn.Linear:
            trial.add(FastPath.BLOCKS, predicted)
        is_usual = FastPath.PADDING in trial.exact and has_common_cache(model) and may_pad_left(model)
        if is_usual and trial.add_layout(FastPath.PACKING, predicted) and FastPath.ANSWER_POSITIONS in trial.exact:
            trial.add_layout(FastPath.SLOTS, in_slots)
        if is_usual and trial.add(FastPath.CACHE, partial(sampled, cached, rows)):
            trial.exact.add(FastPath.UNEQUAL_PROMPTS)
        elif accepts_cache(model) and not rope.mixes_rows(model):
            trial.add(FastPath.CACHE, partial(sampled, cached, *by_prompt))
        if FastPath.CACHE not in trial.exact and not trial.agrees(partial(sampled, Uncached, *by_prompt)):
            raise UserError(
                f"{role.model.setting}: what {role.model.path} predicts for a token depends on later tokens or on "
                "other rows, so its answers have no well-defined probability.\nName a causal language model."
            )

    _check(model, role, set(FastPath) - {FastPath.POOLING}, own, find)


def check_reward_model(reward_model: Any, role: Role, may_pool: bool) -> int | None:
    """Returns how many logits this `RewardModel` gives. Without `may_pool`, only its own forward pass is tried."""
    model = reward_model.model
    rows, pad_id = _rows(role, role.sample_row("3")), getattr(model.config.get_text_config(), "pad_token_id", None)
    if may_pool and pad_id is not None and 0 <= pad_id < role.encoder.vocabulary.size:
        rows[1].ids[-1] = pad_id  # which transformers reads past

    def own() -> Tensor:
        logits = [reward_model.own_logits([row]) for row in rows]
        if len({each.shape for each in logits}) > 1:
            raise UserError(
                f"{role.model.setting}: {role.model.path} scores each token, not a text.\n"
                f"Make one number of them in a function of your own, named by {role.name}._target_=…"
            )
        return torch.cat(logits)

    def pooled(batch: list[Encoded]) -> Tensor:
        return reward_model.pooled_logits(batch, "last", pad_id)

    def find(trial: _Trial) -> None:
        pools = may_pool and trial.add(FastPath.POOLING, lambda: torch.cat([pooled([row]) for row in rows]))
        batched = partial(pooled if pools else reward_model.own_logits, rows)
        pads = not rope.mixes_rows(model) and trial.add(FastPath.PADDING, batched)
        if pools and pads and has_common_cache(model) and may_pad_left(model):
            trial.add_layout(FastPath.PACKING, batched)

    of_decoders = {FastPath.POOLING, FastPath.PACKING} if reward_model.is_causal else set()
    return _check(model, role, {FastPath.ATTENTION, FastPath.PADDING} | of_decoders, own, find, may_pool)


def _check(
    model: Any, role: Role, wanted: set[FastPath], own: Callable[[], Tensor], find: Callable[[_Trial], None], *key: Any
) -> int | None:
    is_fused = model.config._attn_implementation == "sdpa"
    key += (role.model.path, inspect.unwrap(type(model).forward), model.config.to_json_string(), is_fused)
    if key not in _verdicts:
        _verdicts[key] = _tried(model, role, is_fused, own, find)
    exact, width = ranks.from_main(_verdicts[key])  # ranks must take the same steps, whatever their hardware rounds
    allow(model, exact)
    if is_fused:
        _set_attention(model, "sdpa" if FastPath.ATTENTION in exact else "eager")
    if plain := [
        path.value for path in FastPath if path in wanted - exact and (is_fused or path != FastPath.ATTENTION)
    ]:
        note(
            f"{role.name}: {role.model.path} takes the plain path, which is slower but gives its own results. "
            f"It does without: {', '.join(plain)}."
        )
    return width


@torch.no_grad()
def _tried(
    model: Any, role: Role, is_fused: bool, own: Callable[[], Tensor], find: Callable[[_Trial], None]
) -> _Checked:
    is_fp32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    allow(model, set())
    with _computing_in_fp32(model):
        try:
            trial = _Trial(model, own)
        except UserError:
            raise
        except Exception as error:  # a model's own code may fail in any way
            _reraise_out_of_memory(error)
            if not is_fp32:  # it may insist on its precision, in which rounding would hide a fault
                return _Checked(frozenset(), None)
            raise UserError(
                f"{role.model.setting}: the forward pass of {role.model.path} fails on text alone: "
                f"{first_line(error)}\nName a model that runs in the installed version of transformers."
            ) from error
        if is_fused and not trial.add(FastPath.ATTENTION, own):
            _set_attention(model, "eager")
        find(trial)
    return _Checked(frozenset(trial.exact), trial.wanted.shape[1])


def _rows(role: Role, frame: Encoded) -> list[Encoded]:
    """Arbitrary tokens as prompts and answers of unequal lengths, between the markers of `frame`."""
    vocabulary = role.encoder.vocabulary
    plain = [token for token in range(min(vocabulary.size, 1000)) if not vocabulary.is_control(token)]
    tokens = cycle(seeds.generator("check").permutation(plain).tolist())
    opening, closing = frame.ids[: frame.prompt_start], frame.ids[frame.answer_end :]
    # A model's own code may look for the markers in the frame's prompt, so they stay if there is room.
    has_room = len(frame.ids) + max(_PROMPTS) + max(_ANSWERS) <= role.encoder.context
    between = frame.ids[frame.prompt_start if has_room else frame.prompt_end : frame.answer_start]
    room = role.encoder.context - len(opening + between + closing)
    prompts = {length: list(islice(tokens, max(1, min(length, room - room // 2)))) for length in _PROMPTS}
    rows = []
    for prompt_length, answer_length in zip(_PROMPTS, _ANSWERS, strict=True):
        prompt = opening + prompts[prompt_length]
        answer = list(islice(tokens, max(1, min(answer_length, room // 2))))
        start, ids = len(prompt + between), prompt + between + answer + closing
        mask = [0] * start + [1] * (len(ids) - start)
        rows.append(Encoded(ids, mask, len(opening), len(prompt), start, start + len(answer)))
    return rows


def _decoded(model: Any, rows: Sequence[Encoded], pad_id: int, new_cache: Any) -> list[Tensor]:
    """The logits that the sampling loop sees, row after row, when it is made to choose the rows' answers."""
    prompts = list(dict.fromkeys(tuple(row.ids[: row.answer_start]) for row in rows))
    drawn = [
        Continuation(
            prompts.index(tuple(row.ids[: row.answer_start])), len(row.ids) - row.answer_start, seeds.generator("check")
        )
        for row in rows
    ]
    answers = {id(each): row.ids[row.answer_start :] for each, row in zip(drawn, rows, strict=True)}
    seen: dict[int, list[Tensor]] = {id(each): [] for each in drawn}

    def choose(logits: Tensor, active: list[Continuation]) -> tuple[Tensor, Tensor]:
        for each, own in zip(active, logits, strict=True):
            seen[id(each)].append(own)
        tokens = torch.tensor([answers[id(each)][len(each.tokens)] for each in active], device=logits.device)
        return tokens, torch.zeros(len(active))

    state = advance(model, padded(prompts, pad_id, left=True), attention_mask(prompts, left=True), new_cache)
    list(complete(model, state, drawn, choose, (), len(rows)))
    return [logits for row in seen.values() for logits in row]


def _stepped(model: Any, rows: Sequence[Encoded]) -> Tensor:
    """As `_decoded`, for sampling in slots."""
    seen = []

    def draw(logits: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        seen.append(logits)
        return logits.argmax(-1), logits[:, 0]

    slots = Slots(model, len(rows), max(len(row.ids) for row in rows), draw, 0, PACES["cpu"])
    slots.read({slot: row.ids[: row.answer_start] for slot, row in enumerate(rows)})
    lengths = [len(row.ids) - row.answer_start for row in rows]
    for turn in range(max(lengths)):
        places = [min(row.answer_start + turn, len(row.ids)) - 1 for row in rows]
        slots.run([row.ids[place] for row, place in zip(rows, places, strict=True)], places)
    return torch.stack([seen[turn][slot] for slot, length in enumerate(lengths) for turn in range(length)])


@contextmanager
def _narrow_windows(model: Any) -> Iterator[bool]:
    owners = [model.config.get_text_config(decoder=True), *model.modules()]
    windows = [(owner, window) for owner in owners if (window := vars(owner).get("sliding_window"))]
    try:
        for owner, _ in windows:
            owner.sliding_window = _WINDOW
        yield bool(windows)
    finally:
        for owner, window in windows:
            owner.sliding_window = window


@contextmanager
def _computing_in_fp32(model: nn.Module) -> Iterator[None]:
    """Half precision rounds so much that a fault could hide in it. A layer is converted only while it runs, so the
    model's memory isn't doubled, and weights that wait for ZeRO-3 stay in their file.
    """
    layers = list(_layers(model))
    in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
    running: list[ExitStack] = []

    def enter(layer: nn.Module, _: Any) -> None:
        running.append(ExitStack())
        running[-1].enter_context(_as_fp32(layer.parameters()))

    with ExitStack() as stack:
        rest = [parameter for parameter in model.parameters() if id(parameter) not in in_layers]
        stack.enter_context(_as_fp32([*rest, *model.buffers()]))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(enter))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.pop().close(), always_call=True))
        yield


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_block = not isinstance(child, nn.ModuleList) and list(child.children())
        if isinstance(module, nn.ModuleList) and is_block:
            yield child
        else:
            yield from _layers(child)


@contextmanager
def _as_fp32(tensors: Iterable[Tensor]) -> Iterator[None]:
    stored = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in stored:
            tensor.data = data.to(device()).to(torch.float32 if data.is_floating_point() else data.dtype)
        yield
    finally:
        for tensor, data in stored:
            tensor.data = data


@contextmanager
def _plain_attention(model: Any) -> Iterator[None]:
    """As the model's own file writes it out. The fused kernel knows nothing of an architecture's additions."""
    is_fused = model.config._attn_implementation == "sdpa"
    if is_fused:
        _set_attention(model, "eager")
    try:
        yield
    finally:
        if is_fused:
            _set_attention(model, "sdpa")


def _set_attention(model: Any, name: str) -> None:
    """A model that can't switch has attention code of its own, which we leave alone anyway."""
    if model.config._attn_implementation != name and model._can_set_attn_implementation():
        parts = [part for part in ("text_config", "encoder", "decoder") if part in model.config.sub_configs]
        model.set_attn_implementation(dict.fromkeys(["", *parts], name))


def _reraise_out_of_memory(error: Exception) -> None:
    """Running out of memory says nothing of the model."""
    if is_out_of_memory(error):
        raise error
