import shutil
from types import SimpleNamespace

import pytest
import torch

from poseadapter.errors import PoseAdapterError
from poseadapter.training.caching import CacheKeys, CachePlan
from poseadapter.training.encoders import Encoders
from poseadapter.training.examples import iter_views
from poseadapter.training.tensor_cache import TensorCache

CPU = torch.device("cpu")


@pytest.fixture
def build_caches(read_rows, tmp_path):
    """Build the caches of a dataset, and return the encoders and all views."""

    def build(pipe, root, *overrides):
        config, data = read_rows(root, *overrides, resolution=32)
        encoders, views = Encoders(pipe, 8, torch.float32, CPU), list(iter_views(data.rows))
        CachePlan(encoders, CacheKeys.from_views(views), tmp_path / "cache", config.cache).fill()
        return encoders, views

    return build


def count_entries(root):
    from safetensors.torch import load_file

    counts = dict.fromkeys(["latents", "captions", "prompts"], 0)
    for path in root.glob("*/*.safetensors"):
        counts[path.parent.name.split("-")[0]] += len(load_file(path)["keys"]) // 16
    return counts


@pytest.mark.parametrize("t5", [True, False])
def test_cached_entries_match_stock_pipeline_without_encoders(make_pipe, build_caches, scenes, make_config, t5):
    stock, pipe = make_pipe(t5=t5), make_pipe(t5=t5)
    encoders, views = build_caches(pipe, scenes)
    assert pipe.text_encoder_3 is None and encoders.get_live_modules() == []
    pipe.vae = pipe.text_encoder = pipe.text_encoder_2 = None

    examples = [views[0], views[1], views[2]._replace(prompt="")]
    batch = encoders.build_batch(examples, list(map(encoders.fetch, examples)), make_config().objective)
    prompts = [example.prompt for example in examples]
    embeds, _, pooled, _ = stock.encode_prompt(prompts, None, None, max_sequence_length=8)
    pixels = torch.stack([example.load_pixels() for example in examples]) / 127.5 - 1
    assert torch.equal(pixels[0].flip(-1), pixels[1])
    latents = (stock.vae.encode(pixels).latent_dist.mean - 0.0609) * 1.5305
    caption = stock.encode_prompt(examples[0].items[0].caption, None, None)[2][0]
    actual = (
        encoders.get_prompt_embeddings(prompts).tokens,
        batch.text.pooled,
        batch.latents,
        batch.layouts.captions[0, 0],
    )
    torch.testing.assert_close(actual, (embeds, pooled, latents, caption), atol=1e-4, rtol=1e-4)


def test_live_and_cached_runs_have_the_same_losses(train, finished_run, tmp_path, read_metric):
    train(tmp_path, "cache.latents=false", "cache.captions=false", "cache.prompts=false", "data.workers=2")
    assert not list(tmp_path.glob("cache/*/*.safetensors"))
    assert read_metric(tmp_path, "train/loss") == pytest.approx(read_metric(finished_run, "train/loss"), rel=1e-4)


def test_only_changed_inputs_are_reencoded(make_pipe, build_caches, scenes_copy, tmp_path):
    def count_added_entries(pipe):
        before = count_entries(tmp_path / "cache")
        build_caches(pipe, scenes_copy)
        return {kind: count - before[kind] for kind, count in count_entries(tmp_path / "cache").items()}

    first = count_added_entries(make_pipe())
    assert first["latents"] == 20
    rows = scenes_copy / "metadata.jsonl"
    rows.write_text(rows.read_text().replace('"caption": "a ', '"caption": "one ', 1))
    assert count_added_entries(make_pipe()) == {"latents": 0, "captions": 1, "prompts": 1}
    modified_pipe = make_pipe()
    next(modified_pipe.vae.parameters()).add_(0.01)
    assert count_added_entries(modified_pipe) == {"latents": 20, "captions": 0, "prompts": 0}


def test_insufficient_disk_space_raises_before_encoding(make_pipe, build_caches, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(PoseAdapterError, match=r"caches need .* GB \(latents .*cache\.dir=DIR"):
        build_caches(make_pipe(), scenes)
    assert sum(count_entries(tmp_path / "cache").values()) == 0


def test_prompts_above_max_prompt_gb_are_not_cached(tiny_pipe, build_caches, scenes):
    encoders, _ = build_caches(tiny_pipe, scenes, "cache.max_prompt_gb=0.00001")
    assert set(encoders.caches) == {"latents", "captions"} and tiny_pipe.text_encoder_3 in encoders.get_live_modules()


def test_fill_resumes_after_crash_and_rebuilds_truncated_shard(tmp_path):
    chunks, encoded = [["1", "2"], ["3", "4"], ["5"]], []

    def encode(keys):
        encoded.append(keys)
        if encoded == chunks:
            raise KeyboardInterrupt
        return keys, [{"value": torch.ones(int(key))} for key in keys]

    with pytest.raises(KeyboardInterrupt):
        TensorCache(tmp_path, "numbers", "encoder").fill(chunks, str, encode)
    truncated_shard = min(tmp_path.glob("*/*.safetensors"))
    truncated_shard.write_bytes(truncated_shard.read_bytes()[:-3])
    cache = TensorCache(tmp_path, "numbers", "encoder")
    cache.fill(chunks, str, encode)
    assert len(encoded) == 5
    assert [cache[key]["value"].sum() for key in "12345"] == [1, 2, 3, 4, 5]
