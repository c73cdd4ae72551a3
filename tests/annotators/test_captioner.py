import pytest
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

from poseadapter.annotators.captioner import load_captioner
from poseadapter.errors import PoseAdapterError

TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def qwen_directory(tmp_path_factory):
    """The default captioner's classes, with random weights."""
    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=letters, merges=[])
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|im_start|>"]
    tokenizer.add_tokens(special, special_tokens=True)
    start, end, image, video, _ = tokenizer.convert_tokens_to_ids(special)
    small = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3}
    config = transformers.Qwen3VLConfig(
        text_config={
            **small,
            "vocab_size": len(tokenizer),
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
        },
        vision_config={**small, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("qwen")
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(directory)
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(directory)
    return directory


def test_batched_answers_match_unbatched(qwen_directory):
    captioner = load_captioner(str(qwen_directory), "cpu")
    captioner.model.float()  # in bfloat16, padding could change a random model's argmax
    images = [Image.new("RGB", (90, 60), "red"), Image.new("RGB", (900, 2), "blue")]
    questions = ["Describe the car.", "Describe only the main dog, and leave out the car."]
    answers = captioner.answer_questions(images, questions, 6)
    assert answers == [
        captioner.answer_questions([image], [question], 6)[0] for image, question in zip(images, questions, strict=True)
    ]
    assert answers[0] != answers[1]
    assert all(0 < len(answer) <= 6 for answer in answers)


def test_decoding_disables_cudnn_attention(qwen_directory):
    captioner, cudnn_states = load_captioner(str(qwen_directory), "cpu"), []
    captioner.model.register_forward_hook(lambda *_: cudnn_states.append(torch.backends.cuda.cudnn_sdp_enabled()))
    captioner.answer_questions([Image.new("RGB", (64, 64))], ["What?"], 2)
    assert cudnn_states == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_text_only_model_is_rejected(tmp_path):
    transformers.BertTokenizer().save_pretrained(tmp_path)
    with pytest.raises(PoseAdapterError, match="not a chat model that takes images"):
        load_captioner(str(tmp_path), "cpu")
