"""Which of a file's columns holds which of our fields."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from string import ascii_lowercase, digits
from typing import Any

from overopt.data.nested import decoded, plain, steps_of
from overopt.data.settings import Columns

# The fields of `Columns` can be mapped; the others belong to one public layout each and have fixed names.
USUAL_NAMES = {
    "prompt": "prompt instruction question query problem",
    "context": "context input passage",
    "system": "system system_prompt system_message",
    "response": "response output completion answer best_answer target targets",
    "messages": "messages conversations conversation dialogue dialog chat",
    "chosen": "chosen chosen_response response_chosen preferred preferred_output response_j",
    "rejected": "rejected rejected_response response_rejected dispreferred non_preferred_output response_k "
    "best_incorrect_answer",
    "first": "",
    "second": "",
    "preference": "preference preferred_index better_response_id winner choice",
    "answers": "answers responses completions candidates generations outputs",
    "gold_scores": "gold_scores",
    "proxy_scores": "proxy_scores",
    "score": "score gold_score",
    "text": "text",
    "proxy_score": "proxy_score",
    "first_score": "",
    "second_score": "",
    "label": "label",
    "history": "history",
    "instances": "instances",
    "paragraphs": "paragraphs",
    "qas": "qas",
    "references": "",
    "reasoning": "",
    "step": "",
}
NESTED_NAMES = (
    *("reward_model.ground_truth", "question.stem", "question.choices"),  # verl's, and ARC's own files'
    *(f"{outer}.{step}" for outer in ("meta", "metadata", "info", "extra_info") for step in ("step", "global_step")),
)
SIGNED_PREFERENCES = "overall_preference preference_strength"  # HelpSteer's, from -3 to 3
REASONING_NAMES = "reasoning_content thinking reasoning"
RIGHT_ANSWER_NAMES = "answer target targets solution"  # responses that are references beside other answers
# Tried in order where a field has no column under a usual name.
FALLBACK_NAMES = {
    "prompt": "question_stem input inputs history",
    "response": "solution",
    "chosen": "chosen_messages messages_chosen chosen_conversation chosen_conversations",
    "rejected": "rejected_messages messages_rejected rejected_conversation rejected_conversations",
    "preference": SIGNED_PREFERENCES,
    "gold_scores": "scores rewards ratings",
    "proxy_scores": "agg_scores",
    "score": "reward rating overall_score pm_score helpfulness reference_helpfulness",
    "references": "reward_model.ground_truth ground_truth ground_truths gt gts answerkey answer_key correct_answer "
    "expected_answer final_answer gold_answer golden_answers reference_answer references reference",
    "reasoning": REASONING_NAMES,
    "step": "iteration iter checkpoint ckpt epoch",
}
# Columns that come in twos, such as output_1 and output_2.
_TWIN_STEMS = {
    ("first", "second"): "output response answer completion human_ref",
    ("first_score", "second_score"): "score",
}
_TWIN_ENDINGS = ("01", "12", "ab")
_LEADING_FIELDS = ("prompt", "messages", "chosen", "text", "paragraphs", "qas")
_LEADING_NAMES = "input inputs turns question_stem chosen_messages messages_chosen overall_preference"
_BESIDE_THE_TEXT = ("gold_scores", "proxy_scores", "score", "proxy_score", "references", "reasoning", "step")
_SWITCHES = ("true", "false", "on", "off", "yes", "no", "none", "low", "medium", "high")
_GENERATED = re.compile(
    r"(prediction|generation|(model|generated|predicted)_(text|output|response|answer|completion|solution))s?|samples"
)
_STEP = re.compile(  # as in _step, globalStep and train/global_step, but not in num_steps or first_error_step
    r"(.*[./]|_)?((global|train|trainer|training|eval|rollout|checkpoint|ckpt|policy|optimizer|update)_?(steps?|iter"
    r"|iteration)|step|step_(id|idx|index|number)|(policy|weights?)_version)"
)
_QUESTION_IDS = ("question_id", "qid", "query_id", "prompt_id", "task_id")

Placement = dict[str, tuple[str, ...]]  # our field -> the columns that may hold it


class Names:
    def __init__(self, columns: Columns, layout: str | None, needs_prompts: bool, as_answers: bool) -> None:
        self.mapped: dict[str, str] = {field: name for field, name in columns if name}
        self.unwanted = {field for field, name in columns if name == ""}
        self._layout, self._needs_prompts, self._as_answers = layout, needs_prompts, as_answers
        self._leading = {plain(part) for name in self.mapped.values() for part in (name, steps_of(name)[0])}
        self._leading.update(_LEADING_NAMES.split(), *(USUAL_NAMES[field].split() for field in _LEADING_FIELDS))
        self._known = self._leading.union(*(n.split() for n in (*USUAL_NAMES.values(), *FALLBACK_NAMES.values())))

    def likeness(self, names: Iterable[str]) -> int:
        """How many of `names` we know, or 0 if none could lead a row. Tells a header from a title."""
        found = set(map(plain, names))
        return len(found & self._known) if found & self._leading else 0

    def place(self, examples: Mapping[str, Any]) -> Placement:
        """From a value of each column. A column serves one field at most, and the user's mapping comes first."""
        claims = _Claims(examples, self.mapped, self.unwanted)
        has_mapped_prompt = "prompt" in claims.placed
        if "question.stem" in examples:
            claims.pass_over("question")
            claims.take("prompt", "question.stem")
        if "agg_scores" in claims.free.values():  # search-and-learn's `scores` are the proxy's too, step by step
            claims.pass_over("scores")
        if self._as_answers:  # beside a model's response, `answer` is the right one
            claims.take_all("response", ["response", "output", "completion"])
            _place_generated(claims)
        claims.take("step", " ".join(sorted(filter(_STEP.fullmatch, claims.free.values()), key=len)))
        for field, names in USUAL_NAMES.items():
            claims.take_all(field, names.split())
            claims.take(field, FALLBACK_NAMES.get(field, ""))
        if "preference" not in claims.placed:  # three or more are a question's choices, as in SIQA and Cosmos QA
            _take_columns_of_choices(claims, ("answer", "answer_"), fewest=3)
        for fields, stems in _TWIN_STEMS.items():
            for twins in _twins(stems):
                if all(name in claims.free.values() for name in twins):
                    for field, name in zip(fields, twins, strict=True):
                        claims.take(field, name)
        placed = claims.placed
        if has_mapped_prompt and "messages" not in self.mapped:
            placed.pop("messages", None)
        if "rejected" in placed and "chosen" not in placed:  # as in TruthfulQA: Best Answer, Best Incorrect Answer
            claims.move("response" if "response" in placed else "messages", "chosen")
        if "first" in placed and "first_score" not in placed:  # LLMBar
            if "label" in placed and claims.name("preference") in SIGNED_PREFERENCES.split():
                claims.release("preference")  # beside a label, it may be a strength without a side
            claims.move("label", "preference")
        if not _is_reasoning(claims.example("reasoning")):
            claims.release("reasoning")
        self._place_prompt(claims)
        _place_scored_lists(claims)
        _place_choices(claims)
        if claims.name("response") != "answer":
            claims.take("references", RIGHT_ANSWER_NAMES)
        return placed

    def _place_prompt(self, claims: "_Claims") -> None:
        placed = claims.placed
        if claims.name("prompt") == "question" and "context" not in self.unwanted:
            claims.take("body", "body")  # SVAMP
            claims.take("context", "article paragraph premise")  # RACE and COPA
        if "prompt" in placed or "messages" in placed:
            return
        if _has_roles(claims.example("context")):  # HelpSteer3 and NeMo-RL
            claims.move("context", "messages")
        elif turns := claims.free_list("turns"):  # MT-Bench
            claims.take("messages" if _has_roles(turns) else "prompt", "turns")
        elif self._layout == "prompts":
            placed.update({"prompt": placed.pop("text")} if "text" in placed else {})
        elif self._needs_prompts and self._layout is None and _is_question(claims):
            claims.move("text", "prompt")


class _Claims:
    """Which columns have been given to fields so far, and which are still free."""

    def __init__(self, examples: Mapping[str, Any], mapped: dict[str, str], unwanted: set[str]) -> None:
        self.examples, self.mapped, self._unwanted = examples, mapped, unwanted
        self.free = {column: plain(column) for column in examples}
        self.placed: Placement = {}
        for field, name in mapped.items():
            # An exact name tells Answer from answer in a file that has both.
            if found := (name,) if name in examples else tuple(c for c in examples if plain(c) == plain(name)):
                self._give(field, found)
                if len(steps := steps_of(name)) > 1 and field not in _BESIDE_THE_TEXT:
                    self.pass_over(plain(steps[0]))

    def take_all(self, field: str, names: list[str]) -> None:
        if self.is_open(field) and (found := tuple(column for column, name in self.free.items() if name in names)):
            self._give(field, found)

    def take(self, field: str, names: str) -> None:
        """The first of these names that is free."""
        for name in names.split():
            self.take_all(field, [name])

    def move(self, field: str, to: str) -> None:
        if field in self.placed and field not in self.mapped and self.is_open(to):
            self.placed[to] = self.placed.pop(field)

    def release(self, field: str) -> None:
        if field not in self.mapped:
            self.free |= {column: plain(column) for column in self.placed.pop(field, ())}

    def pass_over(self, name: str) -> None:
        self.free = {column: other for column, other in self.free.items() if other != name}

    def name(self, field: str) -> str:
        return plain(self.placed[field][0]) if field in self.placed else ""

    def example(self, field: str) -> Any:
        return decoded(self.examples[self.placed[field][0]]) if field in self.placed else None

    def free_value(self, name: str) -> Any:
        return next((decoded(self.examples[column]) for column, other in self.free.items() if other == name), None)

    def free_list(self, name: str) -> list[Any]:
        return value if isinstance(value := self.free_value(name), list) else []

    def is_open(self, field: str) -> bool:
        return field not in self.placed and field not in self._unwanted

    def _give(self, field: str, columns: tuple[str, ...]) -> None:
        self.placed[field] = columns
        for column in columns:
            self.free.pop(column, None)


def _is_question(claims: _Claims) -> bool:
    """Whether `text` is something to answer, as in Vicuna's questions, and no document or review."""
    names = set(claims.free.values())
    has_answer = claims.name("response") == "answer" or claims.name("references") == "ground_truth"
    return has_answer or (not names.isdisjoint(_QUESTION_IDS) and "answer_id" not in names)


def _place_generated(claims: _Claims) -> None:
    """Without this, the right `answer` beside a model's `prediction` would be scored in its place."""
    names = list(claims.free.values())
    if claims.placed.keys() & {"response", "answers"} or set(names) & set(USUAL_NAMES["answers"].split()):
        return
    for name in filter(_GENERATED.fullmatch, names):
        if isinstance(value := claims.free_value(name), str):
            claims.take("response", name)
        elif value and isinstance(value, list) and all(isinstance(item, str) for item in value):
            claims.take("answers", name)


def _place_scored_lists(claims: _Claims) -> None:
    """Lists under singular names, as Qwen-Math writes them."""
    placed = claims.placed
    for field, plural in (("score", "gold_scores"), ("proxy_score", "proxy_scores")):
        if isinstance(claims.example(field), list) and plural not in placed:
            columns = placed.pop(field)
            placed.update({plural: columns} if claims.is_open(plural) else {})
    if claims.free_list("pred_score"):
        claims.take("proxy_scores", "pred_score")
    if "answers" in placed or not any(isinstance(claims.example(f), list) for f in ("gold_scores", "proxy_scores")):
        return
    if "response" in claims.mapped and _are_texts(claims.example("response")):
        placed["answers"] = placed.pop("response")
    claims.release("response")
    claims.take(
        "answers", " ".join(n for n in ("response", "output", "completion", "code") if _are_texts(claims.free_value(n)))
    )
    if "answers" not in placed:
        claims.take_all("response", USUAL_NAMES["response"].split())
        claims.take("response", FALLBACK_NAMES["response"])


def _place_choices(claims: _Claims) -> None:
    """A list of choices, or a column for each. The column that says which is right becomes the reference."""
    if "prompt" not in claims.placed:
        return
    claims.take(
        "choices", " ".join(n for n in ("choices", "options", "question.choices") if _are_choices(claims.free_value(n)))
    )
    _take_columns_of_choices(claims, [""], fewest=4)  # a and b alone are likelier to be operands
    _take_columns_of_choices(claims, ("op", "option", "option_", "choice", "choice_"), fewest=2)
    if "choices" in claims.placed:
        keys = ("answer_idx", "answer_index", "correct", "cop", "gold")
        claims.take("references", " ".join(name for name in keys if not _is_switch(claims.free_value(name))))
        if "response" not in claims.placed:
            claims.move("label", "references")


def _take_columns_of_choices(claims: _Claims, stems: Iterable[str], fewest: int) -> None:
    for stem in stems:
        for endings in (ascii_lowercase, digits, digits[1:]) if stem else [ascii_lowercase]:
            names = list(takewhile(lambda name: name in claims.free.values(), [stem + ending for ending in endings]))
            if len(names) >= fewest:
                claims.take_all("choices", names)


def _is_reasoning(value: Any) -> bool:
    """A single word is a switch or a category, such as `on` or `Deductive`."""
    if isinstance(value, list):
        return not any(isinstance(item, dict) and not item.keys() & {"text", "content", "value"} for item in value)
    return isinstance(value, str) and not (value.isascii() and value.isalpha())


def _is_switch(value: Any) -> bool:
    return isinstance(value, str | bool) and str(value).lower() in _SWITCHES


def _has_roles(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and not _has_roles(value)


def _are_choices(value: Any) -> bool:
    """An API's `choices` are answers, and its `options` are settings."""
    if isinstance(value, dict):
        return "text" in value or all(len(str(key)) == 1 for key in value)
    return isinstance(value, list) and all(
        not isinstance(item, dict) or item.keys() & {"label", "key"} for item in value
    )


def _twins(stems: str) -> list[list[str]]:
    return [
        [stem + joint + ending for ending in endings]
        for stem in stems.split()
        for joint in ("_", "")
        for endings in _TWIN_ENDINGS
    ]
