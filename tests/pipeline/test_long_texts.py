"""Prompts and captions that exceed a family's default `max_sequence_length`. The tiny tokenizers split into bytes."""

import pytest
import torch

from poseadapter import Layout, PoseAdapterError, apply_layout
from poseadapter.backbones.text_encoding import Prompts, TextOptions
from poseadapter.training.encoders import Encoders

SIZE = {"width": 64, "height": 64, "num_inference_steps": 1}


@pytest.fixture
def pipe(make_pipe, family):
    pipe = make_pipe(family=family)
    pipe.unload_pose_adapter()
    return pipe


@pytest.fixture
def default_length(pipe):
    return pipe.defaults["max_sequence_length"]


@pytest.fixture
def long_texts(default_length):
    """Two texts that differ only after `default_length` tokens."""
    return ["q" * default_length + ending * 40 for ending in "xz"]


def create_layout(prompt="a dog", caption="a duck"):
    return Layout.parse({"prompt": prompt, "objects": [{"caption": caption, "box": [0, 0, 0.5, 1], "mesh": "none"}]})


def test_long_prompt_matches_the_stock_pipeline_at_its_full_length(
    pipe, long_texts, generate, generate_stock, assert_images_equal
):
    prompt, options = long_texts[0], SIZE | {"guidance_scale": 0.0}
    (length,) = pipe.backbone.text.count_tokens(pipe, [prompt])
    expected = generate_stock(pipe, prompt=prompt, max_sequence_length=length, **options)
    assert not torch.allclose(generate_stock(pipe, prompt=prompt, **options), expected, atol=1e-3)
    assert_images_equal(generate(pipe, layout=Layout(prompt=prompt), **options), expected)
    assert_images_equal(generate(pipe, prompt=prompt, **options), expected)


@pytest.mark.parametrize("field", ["prompt", "caption"])
def test_end_of_a_long_text_changes_the_image_unless_the_length_is_explicit(
    pipe, long_texts, default_length, generate, caplog, field
):
    layouts = [create_layout(**{field: text}) for text in long_texts]
    assert not torch.allclose(*(generate(pipe, layout=layout, **SIZE) for layout in layouts), atol=1e-5)
    assert "--max-sequence-length" not in caplog.text
    assert torch.equal(*(generate(pipe, layout=item, max_sequence_length=default_length, **SIZE) for item in layouts))
    assert f"was truncated to {default_length}. To use all of it, pass --max-sequence-length" in caplog.text


def test_each_embedding_is_independent_of_its_batch(pipe, long_texts, default_length, assert_images_equal):
    encoding, options, texts = (
        pipe.backbone.text,
        TextOptions(default_length, can_extend=True),
        ("a dog", long_texts[0]),
    )
    with torch.no_grad():
        for encode in (
            lambda batch: encoding.encode_prompts(pipe, Prompts(batch), options).split_rows(),
            lambda batch: encoding.encode_regions(pipe, batch, options),
        ):
            for text, actual in zip(texts, encode(texts), strict=True):
                (expected,) = encode((text,))
                assert_images_equal(actual.tokens, expected.tokens)
                assert actual.get_repeats().tolist() == expected.get_repeats().tolist()


def test_batch_with_a_long_prompt_matches_single_calls(pipe, long_texts, generate, assert_images_equal):
    layouts = [create_layout(), create_layout(prompt=long_texts[0])]
    singles = [generate(pipe, [seed], layout=layout, **SIZE) for seed, layout in enumerate(layouts)]
    assert_images_equal(generate(pipe, range(2), layout=layouts, **SIZE), torch.cat(singles))


def test_apply_layout_does_not_truncate_the_prompt(pipe, long_texts, make_stock_pipe, generate):
    stock_pipe = make_stock_pipe(pipe)
    with apply_layout(stock_pipe, create_layout()):
        assert not torch.allclose(*(generate(stock_pipe, prompt=text, **SIZE) for text in long_texts), atol=1e-5)


@pytest.mark.parametrize(("family", "limit"), [("sd3", 512), ("z-image", 1504)])
def test_text_beyond_the_models_limit_is_rejected(pipe, generate, default_length, limit):
    layout = create_layout(prompt="q" * limit)
    with pytest.raises(PoseAdapterError, match=f"accepts {limit}.*--max-sequence-length {default_length}"):
        generate(pipe, layout=layout, **SIZE)
    assert generate(pipe, layout=layout, max_sequence_length=default_length, **SIZE).isfinite().all()


@pytest.mark.parametrize("family", ["z-image"])
def test_captions_may_fill_the_rotary_table_but_not_exceed_it(pipe, generate):
    used_length = sum(pipe.backbone.text.count_tokens(pipe, ["q" * 800, "x"])) - 1
    assert generate(pipe, layout=create_layout("q" * 800, "x" * (1504 - used_length)), **SIZE).isfinite().all()
    with pytest.raises(PoseAdapterError, match=r"1505 tokens in total.*captions.*--max-sequence-length"):
        generate(pipe, layout=create_layout("q" * 800, "x" * (1505 - used_length)), **SIZE)


@pytest.mark.parametrize("can_extend", [True, False])
@torch.no_grad()
def test_training_encodes_long_prompts_untruncated_or_reports_their_count(
    pipe, family, long_texts, default_length, assert_images_equal, caplog, can_extend
):
    prompts = ["a dog", long_texts[0]]
    lengths = default_length, pipe.backbone.text.count_tokens(pipe, prompts)[1] if can_extend else default_length
    expected = [pipe.backbone.text.encode_texts(pipe, [text], n) for text, n in zip(prompts, lengths, strict=True)]
    encoders = Encoders(pipe, default_length, torch.float32, torch.device("cpu"))
    encoders.check_prompt_lengths(prompts, can_extend)
    for actual, row in zip(encoders.get_prompt_embeddings(prompts).split_rows(), expected, strict=True):
        assert_images_equal(actual.tokens, row.tokens)
    assert ("1 of 2 prompts are truncated" in caplog.text) != can_extend
