import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from poseadapter import PoseAdapterError
from poseadapter.planner import Limits, PlannerOptions, load_llm, plan


@pytest.fixture(scope="module")
def load_random_llm(tmp_path_factory):
    """A loader of a random-weight chat model, whose replies are valid only because of constrained decoding."""
    directory = tmp_path_factory.mktemp("random-llm")
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokens = Tokenizer(models.BPE(vocabulary, []))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="</s>", chat_template=template).save_pretrained(
        directory
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=264, max_position_embeddings=8192, initializer_range=0.5, **sizes)
    LlamaForCausalLM(config).save_pretrained(directory)
    return lambda **options: load_llm(PlannerOptions(str(directory), device="cpu", **options))


def test_constrained_decoding_yields_valid_layout_with_random_weights(load_random_llm):
    layout = plan("two chairs", load_random_llm(), Limits(max_objects=2))
    assert 1 <= len(layout.objects) <= 2
    assert "/" not in layout.meta["planner"]


def test_demo_plan_respects_limits(load_random_llm):
    limits = Limits.from_demo()
    layout = plan("an astronaut", load_random_llm(), limits)
    assert layout.background in limits.backgrounds
    assert all(item.caption in limits.captions and item.box[2] - item.box[0] > 0.2 for item in layout.objects)


def test_planning_is_stateless(load_random_llm):
    llm, limits = load_random_llm(), Limits(max_objects=1)
    first, other, repeated = (plan(text, llm, limits).objects for text in ("a chair", "a blue truck", "a chair"))
    assert first == repeated != other


def test_decoding_disables_cudnn_attention(load_random_llm):
    llm, cudnn_states = load_random_llm(), set()
    llm._model.register_forward_hook(lambda *_: cudnn_states.add(torch.backends.cuda.cudnn_sdp_enabled()))
    plan("a chair", llm, Limits.from_demo())
    assert cudnn_states == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_slow_model_times_out(load_random_llm):
    with pytest.raises(PoseAdapterError, match="did not finish"):
        plan("two chairs", load_random_llm(timeout=1e-6))


def test_directory_without_model_raises_load_error(cli, tmp_path):
    assert "Cannot load the language model" in cli("plan", "a chair", "--llm", str(tmp_path)).stderr


@pytest.mark.slow
def test_smollm_plans_two_chairs_facing_each_other():
    llm = load_llm(PlannerOptions("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"))
    left, right = sorted(plan("two chairs facing each other", llm).objects, key=lambda item: item.box)
    assert "chair" in left.caption and "chair" in right.caption
    assert (left.azimuth, right.azimuth) == (270, 90)
