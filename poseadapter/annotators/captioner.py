"""Captioning with any transformers chat model that accepts images."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from poseadapter.annotators.interfaces import DEFAULT_CAPTIONER
from poseadapter.annotators.load_errors import translate_load_errors
from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.devices import choose_device, choose_dtype, disable_cudnn_attention
from poseadapter.errors import PoseAdapterError

# The adapter trains at 512 px, so captions must not describe finer detail.
MAX_SIDE = 512
MIN_SIDE = 56  # Qwen's processors reject very narrow images


class ChatCaptioner:
    """Queries a vision-language chat model with greedy decoding, so that its answers are deterministic."""

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        self.name, self.model, self.processor = name, model.eval(), processor
        processor.tokenizer.padding_side = "left"
        # SmolVLM and Idefics would upscale each image and split it into as many as 17 tiles.
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False

    @torch.inference_mode()
    def answer_questions(self, images: Sequence[Image.Image], questions: Sequence[str], max_tokens: int) -> list[str]:
        """Return one answer of at most `max_tokens` tokens for each pair of `images` and `questions`."""
        chats = [
            [
                {
                    "role": "user",
                    "content": [{"type": "image", "image": _resize_image(image)}, {"type": "text", "text": text}],
                }
            ]
            for image, text in zip(images, questions, strict=True)
        ]
        inputs = self.processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        ).to(self.model.device, dtype=self.model.dtype)
        with disable_cudnn_attention():
            tokens = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        answers = self.processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]


def _resize_image(image: Image.Image) -> Image.Image:
    scale = min(MAX_SIDE / max(image.size), max(1, MIN_SIDE / min(image.size)))
    width, height = (max(MIN_SIDE, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def load_captioner(name: str = DEFAULT_CAPTIONER, device: str | None = None) -> ChatCaptioner:
    """Load the vision-language chat model `name`, a Hub id or a directory."""
    target_device = choose_device(device)
    with translate_load_errors("captioner", name):
        processor = AutoProcessor.from_pretrained(name)
        if not (hasattr(processor, "image_processor") and processor.chat_template):
            raise PoseAdapterError(f'"{name}" is not a chat model that takes images, as {DEFAULT_CAPTIONER} is.')
        model = AutoModelForImageTextToText.from_pretrained(
            name, dtype=choose_dtype(target_device), device_map=target_device
        )
    return ChatCaptioner(get_portable_name(name), model, processor)
