"""A local transformers model with decoding constrained by a JSON schema."""

import time
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor, LogitsProcessorList

from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.devices import choose_device, disable_cudnn_attention
from poseadapter.errors import PoseAdapterError
from poseadapter.planner.planning import PlanError
from poseadapter.planner.prompt import Message

MAX_NEW_TOKENS = 4096


class _SchemaLogitsProcessor(LogitsProcessor):
    """Masks the logits of tokens that violate the schema. It supports a single greedy sequence."""

    def __init__(self, matcher: LLMatcher, prompt_length: int) -> None:
        self.matcher, self.consumed_length = matcher, prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.matcher.consume_tokens(input_ids[0, self.consumed_length :].tolist())
        self.consumed_length = input_ids.shape[1]
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        return scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -torch.inf)


class LocalModel:
    """A local language model with greedy decoding, so that an instruction always yields the same layout."""

    def __init__(self, name: str, device: str | None, timeout: float) -> None:
        self.name, self.timeout = get_portable_name(name), timeout
        target_device = choose_device(device)
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
            if not self._tokenizer.chat_template:
                raise ValueError("It has no chat template.")
            dtype = torch.float32 if target_device.type == "cpu" else "auto"
            self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError) as error:
            raise PoseAdapterError(
                f"Cannot load the language model {name}: {str(error).splitlines()[0]}\n"
                "Name another chat model with --llm (HuggingFaceTB/SmolLM2-135M-Instruct is a small one), "
                "or a server with --server."
            ) from error
        self._model.to(target_device)
        vocab_size = max(self._model.config.get_text_config().vocab_size, len(self._tokenizer))
        self._grammar_tokenizer = llguidance.hf.from_tokenizer(self._tokenizer, n_vocab=vocab_size)

    def generate_reply(self, messages: list[Message], schema: dict[str, Any]) -> str:
        inputs = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_dict=True, return_tensors="pt"
        ).to(self._model.device)
        prompt_length = inputs["input_ids"].shape[1]
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_flexible": False})
        matcher = LLMatcher(self._grammar_tokenizer, grammar)
        start_time = time.monotonic()
        with disable_cudnn_attention():
            output = self._model.generate(
                **inputs,
                logits_processor=LogitsProcessorList([_SchemaLogitsProcessor(matcher, prompt_length)]),
                do_sample=False,
                repetition_penalty=1.0,
                eos_token_id=self._grammar_tokenizer.eos_token,
                pad_token_id=self._grammar_tokenizer.eos_token,
                max_new_tokens=MAX_NEW_TOKENS,
                max_time=self.timeout,
            )[0, prompt_length:].tolist()
        if output[-1] != self._grammar_tokenizer.eos_token and time.monotonic() - start_time > self.timeout:
            raise PlanError(f"{self.name} did not finish within {self.timeout:g} s. Raise --timeout.")
        return str(self._tokenizer.decode(output, skip_special_tokens=True))
