"""task=preview: the first records as each model will read them. It loads no weights."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

from overopt.base.files import Row, write_jsonl
from overopt.config import Config, Run
from overopt.data.reasoning import reply_of
from overopt.data.records import Record, question, right_answers
from overopt.data.splits import prompt_key
from overopt.models.roles import Role
from overopt.reporting.terminal import Piece, print_files, print_pieces
from overopt.scorers.background import Background
from overopt.scorers.judge import JudgeRole
from overopt.scorers.scorer import Written
from overopt.scorers.settings import FunctionSettings
from overopt.stages.inputs import Inputs, ScorerRole
from overopt.text.encoder import Encoded
from overopt.text.examples import by_passage, examples, merged, prompt_room
from overopt.text.fitting import Tally, describe, fit_for_sampling, fit_for_scoring

_PLACEHOLDER = " (the answer)"  # what scorers are shown where a record has only a prompt
_BASELINE = "(an answer of the initial policy)"


def run(config: Config, run: Run) -> None:
    inputs, rows = Inputs(config, run), []
    records = inputs.read(config.data.path, "data.path")
    groups: Iterable[Sequence[Record]] = ([record] for record in records)
    if inputs.served:
        print("The policy's server gets each prompt as messages, and applies its own template.")
    else:
        groups = by_passage(records, inputs.policy.encoder, config.sft.turns == "all")
    for index, group in enumerate(islice(groups, config.preview.limit)):
        # Scorers never read plain text, and get one question at a time.
        named = _scorers(inputs) if group[0].prompt else []
        scorers = [role for role in named if isinstance(role, Role)]  # a function gets the text as it is
        policy = [] if inputs.served else [(inputs.policy, merged(group))]
        for role, record in [*policy, *((scorer, group[0]) for scorer in scorers)]:
            tally = Tally()
            sides = _as_read(record, role, inputs, tally)
            rows.append({"record": index, "role": role.name} | _fields(record, role, sides) | {"counts": tally})
            title = f"{record.origin} | {role.name} | template {role.template.name}"
            if role.name != "policy":
                title += f" | reasoning {'hidden' if role.hides_reasoning else 'shown'}"
            _show(title + (f" | {describe(tally)}" if tally else ""), record, role, sides)
        for judge in (role for role in named if isinstance(role, JudgeRole)):
            rows += [{"record": index} | row for row in _judged(group[0], judge)]
    for name, scorer in config.called.items():
        if isinstance(scorer, FunctionSettings):
            seen = "without" if scorer.reasoning == "hide" else "with"
            print(f"{name} is the function {scorer.target}, which gets each answer {seen} its reasoning.")
    write_jsonl(run.folder / "preview.jsonl", rows)
    print("«…» is a control token. ⟦…⟧ is the answer: the policy's loss covers exactly that.")
    print_files(run.folder, ["preview.jsonl"])


def _scorers(inputs: Inputs) -> list[ScorerRole]:
    proxies = [role for number, role in enumerate(inputs.proxies) if not number or isinstance(role, JudgeRole)]
    return [*proxies, *([inputs.gold] if inputs.has_gold else []), *inputs.unready_metrics.values()]


def _judged(record: Record, judge: JudgeRole) -> Iterator[Row]:
    """A judge that is loaded here reads its prompt through its template. A server applies its own."""
    key, (answer, other, *_) = prompt_key(record.prompt), (*record.answers, _PLACEHOLDER, _BASELINE)
    references = {key: right_answers(record) or ("(the right answer)",)}
    judge = replace(
        judge, background=Background(references), baselines={key: other if record.answers[1:] else _BASELINE}
    )
    answer = reply_of(answer) if judge.settings.reasoning == "hide" else answer
    for prompt in judge.prompts(Written(record.prompt, answer)):
        title = f"{record.origin} | {judge.name} | the judge {judge.settings.title}"
        if judge.model is None:
            print_pieces(f"{title} | one user message", [Piece(prompt, False, False)])
            yield {"role": judge.name, "text": prompt}
        else:
            sides = judge.model.encoder.prompts([question(prompt)])
            _show(f"{title} | template {judge.model.template.name}", record, judge.model, sides)
            yield {"role": judge.name} | _fields(record, judge.model, sides)


def _as_read(record: Record, role: Role, inputs: Inputs, tally: Tally) -> list[Encoded]:
    config, encoder = inputs.config, role.encoder
    if role.name == "policy" and record.kind in ("prompt", "candidates"):
        room = prompt_room(encoder, inputs.limits, config.sampling.max_new_tokens)
        return fit_for_sampling(encoder.prompts([record.prompt], room)[0], inputs.limits, room, tally)
    if role.name == "policy" or (role.name == "proxy" and record.kind == "pair"):
        every_turn = record.kind == "demonstration" and config.sft.turns == "all"
        return next(examples([record], encoder, inputs.limits, tally, every_turn))
    answers = record.answers[: 2 if record.kind == "pair" else 1] or (_PLACEHOLDER,)
    encoded = encoder.answers([(record.prompt, [answer]) for answer in answers])
    fitted = [fit_for_scoring(side, encoder.context) for (side,) in encoded]
    tally.update(reason for _, reasons in fitted for reason in reasons)
    return [side for side, _ in fitted]


def _fields(record: Record, role: Role, sides: list[Encoded]) -> Row:
    decode = role.encoder.vocabulary.decode
    first, *rest = [
        {"text": side.text or decode(side.ids), "ids": side.ids, "loss_mask": side.loss_mask} for side in sides
    ] or [{"text": "", "ids": [], "loss_mask": []}]
    if not rest:
        return first
    return first | ({"rejected": rest[0]} if record.kind == "pair" else {"further_windows": rest})


def _show(title: str, record: Record, role: Role, sides: list[Encoded]) -> None:
    if not sides:
        print_pieces(title, [])
    names = ("chosen", "rejected") if record.kind == "pair" else (f"first of {len(sides)} windows",)
    for name, side in zip(names, sides, strict=False):
        which = f" | {name}" if len(sides) > 1 else ""
        print_pieces(f"{title}{which} | {len(side.ids):,} tokens", _pieces(side, role))


def _pieces(side: Encoded, role: Role) -> list[Piece]:
    vocabulary, pieces, done = role.encoder.vocabulary, [], 0
    kinds = zip(map(vocabulary.is_control, side.ids), side.loss_mask, strict=True)
    for (is_control, in_loss), tokens in groupby(kinds):
        stop = done + len(list(tokens))
        text = vocabulary.decode(side.ids[done:stop], after=side.ids[max(0, done - 4) : done])
        pieces.append(Piece(text.strip() if is_control else text, is_control, bool(in_loss)))
        done = stop
    return pieces
