"""How a file is read. Defaults and comments are in `conf/keys/reading.yaml`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from overopt.base.settings import Filled, Settings

LayoutName = Literal[
    "pairs",
    "comparisons",
    "candidates",
    "ratings",
    "conversations",
    "instances",
    "squad",
    "demonstrations",
    "prompts",
    "text",
]


class Columns(Settings):
    """The file's name for each of our fields. None leaves it to the usual names; "" ignores the field."""

    prompt: str | None
    context: str | None
    system: str | None
    response: str | None
    messages: str | None
    chosen: str | None
    rejected: str | None
    first: str | None
    second: str | None
    preference: str | None
    answers: str | None
    gold_scores: str | None
    proxy_scores: str | None
    score: str | None
    text: str | None
    proxy_score: str | None = None
    references: str | None = None
    choices: str | None = None
    reasoning: str | None = None
    step: str | None = None


class ReadSettings(Settings):
    columns: Columns
    layout: LayoutName | None
    preference_from: Annotated[int, Field(ge=0, le=1)] | None
    response_delimiter: Filled | None
    hub_config: str | None
    split: str
    eval_split: str | None


class Audit(Settings):
    proxy: Filled | tuple[Filled, ...] | dict[str, float] | None
    gold: str | None
    kl: Filled | None
    window: PositiveInt | None
    checkpoints: Filled | None


class Cleaning(Settings):
    ftfy: bool
    normal_form: Literal["NFC", "NFKC", "NFD", "NFKD"] | None
    wikitext_detokenize: bool
