"""Each optimization, compared with the unoptimized computation."""

import pytest
import torch
from accelerate import cpu_offload

from poseadapter.backbones.sd3.denoiser import SD3Denoiser


@pytest.mark.parametrize("offload", [False, True])
def test_merging_the_zero_text_tokens_is_exact(
    make_pipe, three_object_layout, lora_state_dict, generate, monkeypatch, offload
):
    pipe = make_pipe(torch.float64, t5=False)
    pipe.load_lora_weights(lora_state_dict)
    lengths = []
    pipe.transformer.context_embedder.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    if offload:
        for model in (component for component in pipe.components.values() if isinstance(component, torch.nn.Module)):
            cpu_offload(model, torch.device("cpu"))
    merged = generate(pipe, layout=three_object_layout, max_sequence_length=256)
    monkeypatch.setattr(SD3Denoiser, "merge_padding_tokens", lambda _, transformer, text: text)
    torch.testing.assert_close(
        merged, generate(pipe, layout=three_object_layout, max_sequence_length=256), atol=1e-5, rtol=0
    )
    assert lengths == [78] * 3 + [333] * 3


def test_bfloat16_is_as_close_to_float32_as_stock_diffusers_is(
    make_pipe, single_object_layout, generate, generate_stock
):
    options = {"latents": torch.randn(1, 16, 32, 32, generator=torch.manual_seed(0)), "width": 256, "height": 256}
    reference, pipe = (
        generate_stock(make_pipe(), prompt=single_object_layout.full_prompt, **options),
        make_pipe(torch.bfloat16),
    )
    stock_latents = generate_stock(pipe, prompt=single_object_layout.full_prompt, **options)
    assert (generate(pipe, layout=single_object_layout, adapter_scale=0, **options) - reference).norm() < 1.2 * (
        stock_latents - reference
    ).norm()


def test_blocks_compile_without_graph_breaks_and_layouts_share_graphs(
    make_pipe, single_object_layout, three_object_layout, generate, assert_images_equal
):
    pipe, graphs = make_pipe(num_layers=5, dual_attention_layers=(0, 1)), []
    expected = [generate(pipe, layout=layout) for layout in (single_object_layout, three_object_layout)]
    torch.compiler.reset()
    pipe.enable_compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for layout, latents in zip((single_object_layout, three_object_layout), expected, strict=True):
        assert_images_equal(generate(pipe, layout=layout), latents)
    assert len(graphs) == 3  # dual attention, plain and last


@pytest.mark.cuda
@pytest.mark.parametrize("fp8", [False, True])
def test_cuda_graphs_match_eager_mode(make_pipe, single_object_layout, three_object_layout, generate, fp8):
    if fp8:
        pytest.importorskip("torchao")
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs a GPU with float8")
    pipe = make_pipe(torch.bfloat16).to("cuda")
    expected = [generate(pipe, layout=layout).float() for layout in (single_object_layout, three_object_layout)]
    pipe.enable_compile(fp8=fp8)
    for layout, latents in zip((single_object_layout, three_object_layout) * 2, expected * 2, strict=True):
        assert (generate(pipe, layout=layout) - latents).norm() / latents.norm() < (0.25 if fp8 else 0.06)


@pytest.mark.cuda
def test_medium_offloaded_fits_in_12_gb(single_object_layout):
    from poseadapter.bench.models import build_random_adapter, build_random_pipeline

    torch.cuda.reset_peak_memory_stats()
    pipe = build_random_pipeline("full")
    pipe.load_pose_adapter(build_random_adapter(pipe.transformer))
    pipe.enable_model_cpu_offload()
    pipe(layout=single_object_layout, width=512, height=512, num_inference_steps=2)
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"peak with model offload, loading included: {peak:.1f} GB")
    assert peak < 12


def test_regional_layouts_share_compiled_graphs(make_pipe, family, three_object_layout, generate, assert_images_equal):
    pipe, graphs, graph_counts = make_pipe(family=family), [], []
    pipe.unload_pose_adapter()
    moved = [item.replace(box=[0.1 * index, 0, 0.7, 0.6]) for index, item in enumerate(three_object_layout.objects)]
    layouts = three_object_layout, three_object_layout.replace(objects=moved)
    options = {"width": 64, "height": 64, "max_sequence_length": 48, "guide_strength": 0, "num_inference_steps": 1}
    expected = [generate(pipe, layout=layout, **options) for layout in layouts]
    torch.compiler.reset()
    pipe.enable_compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for layout, latents in zip(layouts, expected, strict=True):
        assert_images_equal(generate(pipe, layout=layout, **options), latents)
        graph_counts.append(len(graphs))
    assert 0 < graph_counts[0] == graph_counts[1]
