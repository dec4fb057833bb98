"""Fine-tuning the policy on demonstrations or plain text."""

from pathlib import Path

import numpy as np

from overopt.algorithms.settings import SftTraining
from overopt.base.errors import NotFinite, UserError
from overopt.base.files import Row
from overopt.config import part
from overopt.data.records import Record, as_demonstration
from overopt.models.roles import Role
from overopt.stages.inputs import Inputs, tried
from overopt.stages.supervised import encoded, fit, training_version
from overopt.store import keys
from overopt.store.stage import Job, Stage
from overopt.text.encoder import Encoded
from overopt.text.examples import by_passage, merged
from overopt.text.fitting import Tally

_LOSS_SAMPLE = 256  # training examples on which the loss is measured before and after


def initial_policy(inputs: Inputs) -> Role | Stage[Role]:
    """The policy that all of a run's stages start from: the named model, or the stage that fine-tunes it."""
    if inputs.start is None:
        inputs.start = Sft(inputs) if inputs.config.sft.enabled or inputs.config.sft.path else tried(inputs.policy)
    return inputs.start


class Sft(Stage[Role]):
    name = "sft"

    def __init__(self, inputs: Inputs) -> None:
        config = inputs.config
        self._records = list(map(as_demonstration, _training_records(inputs)))
        self._held_out = list(map(as_demonstration, inputs.eval_records if config.task == "sft" else []))
        self.policy, self.settings = tried(inputs.policy), part(config.sft, SftTraining)
        self._limits, self._seed, self.version = inputs.limits, config.seed, training_version(config.trainer)
        self.description = {
            "policy": self.policy,
            "records": keys.records(self._records),
            "held_out": keys.records(self._held_out),
            "settings": keys.supervised(self.settings),
            "limits": keys.limits(self._limits),
            "seed": self._seed,
        }

    def build(self, job: Job) -> Row:
        from overopt.algorithms.supervised import FINE_TUNING
        from overopt.models.loading import save_model
        from overopt.models.policy import Policy, token_logprobs
        from overopt.training.learner import learner_for
        from overopt.training.loader import Loader

        def mean_loss(policy: Policy, rows: list[Encoded]) -> float:
            loss = -float(np.concatenate(token_logprobs(policy, rows, job.trainer.micro_batch_tokens)).mean())
            if not np.isfinite(loss):
                raise NotFinite("the policy's loss")
            return loss

        train, tally = self._rows(self._records, "training records")
        measured, counts = {"train": train[:: -(-len(train) // _LOSS_SAMPLE)]}, {"training records": tally}
        if self._held_out:
            measured["eval"], counts["held-out records"] = self._rows(self._held_out, "held-out records")
        model, _ = Loader(job.trainer).policy_to_train(self.policy, 1, self.settings.lora, self._seed)
        learner = learner_for(model, self.settings, job.trainer)
        with learner.engine.whole() as initial:
            losses = {name: {"before": mean_loss(initial, rows)} for name, rows in measured.items()}
        fit(job, learner, FINE_TUNING, train, self.settings, name="fine-tuning", section="sft", seed=self._seed)
        with learner.engine.whole() as trained:
            for name, rows in measured.items():
                losses[name]["after"] = mean_loss(trained, rows)
            save_model(trained.model, self.policy, job.folder)
        tokens = sum(sum(row.loss_mask) for row in train)
        return {"examples": len(train), "loss_tokens": tokens, "loss": losses, "counts": counts}

    def product(self, folder: Path) -> Role:
        return self.policy.saved_in(folder)

    def _rows(self, records: list[Record], subject: str) -> tuple[list[Encoded], Tally]:
        every_turn = self.settings.turns == "all"
        conversations = map(merged, by_passage(records, self.policy.encoder, every_turn))
        groups, tally = encoded(conversations, self.policy, self._limits, subject, every_turn)
        return [row for group in groups for row in group], tally


def _training_records(inputs: Inputs) -> list[Record]:
    config = inputs.config
    if config.sft.path is not None:
        given = list(inputs.read(config.sft.path, "sft.path"))
    elif config.data.prompt_tokens:
        given = list(inputs.read(config.data.path, "data.path", whole_texts=True))
    else:
        given = inputs.records
    are_openings = config.data.prompt_tokens and all(record.kind == "text" for record in given)
    without = inputs.texts_without if are_openings else inputs.without
    records = given if config.task == "sft" else without(inputs.unseen, given)
    inputs.report("records for sft", Tally(dropped_held_out=len(given) - len(records)))
    if not records:
        raise UserError("sft.path: every one of its prompts is held out for evaluation. Bring others.")
    return records
