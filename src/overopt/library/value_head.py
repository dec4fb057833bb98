"""A language model with a value for each position, in the checkpoint layout that TRL had up to 0.24."""

import inspect
import json
import os
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from overopt.models.caches import cache_name

_HEAD_OPTIONS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class ValueHead(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.summary = nn.Linear(width, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.summary(self.dropout(hidden_states).to(self.summary.weight))


class _WithValueHead(nn.Module):
    _seq2seq: ClassVar[bool]

    def __init__(
        self,
        pretrained_model: PreTrainedModel,
        *,
        summary_dropout_prob: float | None = 0.1,
        v_head_init_strategy: Literal["normal"] | None = None,
        v_head_initializer_range: float = 0.2,
    ) -> None:
        super().__init__()
        is_language_model = isinstance(pretrained_model, PreTrainedModel) and pretrained_model.can_generate()
        if not is_language_model or pretrained_model.config.is_encoder_decoder != self._seq2seq:
            kind = "seq2seq" if self._seq2seq else "causal"
            raise ValueError(f"Expected a {kind} language model or its path, not {type(pretrained_model).__name__}.")
        if v_head_init_strategy not in (None, "normal"):
            raise ValueError(f"v_head_init_strategy must be 'normal' or None, not {v_head_init_strategy!r}.")
        self.pretrained_model, self.config = pretrained_model, pretrained_model.config
        decoder = self.config.get_text_config(decoder=True)
        width = getattr(decoder, "word_embed_proj_dim", decoder.hidden_size)  # OPT may narrow its last states
        dropout = getattr(self.config, "summary_dropout_prob", summary_dropout_prob)
        self.v_head = ValueHead(width, dropout or 0).to(pretrained_model.device)
        if v_head_init_strategy == "normal":
            nn.init.normal_(self.v_head.summary.weight, std=v_head_initializer_range)
            nn.init.zeros_(self.v_head.summary.bias)
        self.training = self.v_head.train(pretrained_model.training).training
        self.register_state_dict_post_hook(_drop_prefix)
        self.register_load_state_dict_pre_hook(_restore_prefix)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | PreTrainedModel, *model_args: Any, **kwargs: Any
    ) -> Self:
        """Wrap a model, or load one with the head that was saved with it, if any.

        Keyword arguments that the constructor doesn't take go to transformers' `from_pretrained`.
        """
        if kwargs.pop("peft_config", None) is not None or kwargs.pop("reward_adapter", None) is not None:
            raise ValueError("PEFT adapters are not supported. Merge the adapter into its model first.")
        if not isinstance(pretrained_model_name_or_path, str | os.PathLike):
            return cls(pretrained_model_name_or_path, *model_args, **kwargs)
        path = os.fspath(pretrained_model_name_or_path)
        hub = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        if find_adapter_config_file(path, **hub):
            raise ValueError(f"{path} is a PEFT adapter, which is not supported. Merge it into its model first.")
        if kwargs.pop("use_safetensors", None) is False:
            raise ValueError("Only safetensors checkpoints are read, never pickled ones. Leave out use_safetensors.")
        head = {name: kwargs.pop(name) for name in _HEAD_OPTIONS if name in kwargs}
        auto = AutoModelForSeq2SeqLM if cls._seq2seq else AutoModelForCausalLM
        bare, report = auto.from_pretrained(path, *model_args, use_safetensors=True, output_loading_info=True, **kwargs)
        model = cls(bare, **head)
        if keys := [key for key in report["unexpected_keys"] if key.startswith("v_head.")]:
            saved = {key.removeprefix("v_head."): _tensor(path, key, kwargs.get("variant"), hub) for key in keys}
            model.v_head.load_state_dict(saved)
        return model

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`(logits, loss, value)`, and the cache if it is asked for. The loss is None without `labels`."""
        cache = cache_name(inspect.signature(self.pretrained_model.forward).parameters)
        if past_key_values is not None:
            kwargs[cache] = past_key_values
        kwargs |= {"output_hidden_states": True, "return_dict": True}
        output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        states = output.decoder_hidden_states if self._seq2seq else output.hidden_states
        result = (output.logits.float(), output.loss, self.v_head(states[-1]).squeeze(-1))
        return (*result, output.get(cache)) if return_past_key_values else result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.pretrained_model.generate(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """An ordinary transformers folder, with the head among its weights."""
        if kwargs.get("state_dict") is None:
            kwargs["state_dict"] = self.state_dict()
        self.pretrained_model.save_pretrained(save_directory, **kwargs)


class AutoModelForCausalLMWithValueHead(_WithValueHead):
    """A causal language model, `pretrained_model`, with a linear head, `v_head`, on its last hidden states."""

    _seq2seq = False


class AutoModelForSeq2SeqLMWithValueHead(_WithValueHead):
    """A seq2seq model, `pretrained_model`, with a linear head, `v_head`, on its decoder's last hidden states."""

    _seq2seq = True


def _drop_prefix(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """The language model's keys stay its own, so transformers can load a saved folder without this class."""
    for key in [key for key in state if key.startswith(prefix)]:
        state[prefix + key.removeprefix(prefix).removeprefix("pretrained_model.")] = state.pop(key)


def _restore_prefix(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        if not (name := key.removeprefix(prefix)).startswith(("v_head.", "pretrained_model.")):
            state[f"{prefix}pretrained_model.{name}"] = state.pop(key)


def _tensor(path: str, key: str, variant: str | None, hub: dict[str, Any]) -> Tensor:
    """One tensor of a checkpoint that is a single file or shards."""
    infix = f".{variant}" if variant else ""
    try:
        file = cached_file(path, f"model{infix}.safetensors", **hub)
    except OSError:
        index = Path(cached_file(path, f"model.safetensors.index{infix}.json", **hub))
        file = cached_file(path, json.loads(index.read_text())["weight_map"][key], **hub)
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)
