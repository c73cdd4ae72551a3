"""FLUX.1 schnell, the manual's example of a new family. Only its test registers it."""

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.pipelines.flux.pipeline_output import FluxPipelineOutput
from einops import rearrange
from transformers import CLIPTextModel

from poseadapter.attention.installation import InjectionPoint
from poseadapter.attention.processor import LayoutAttnProcessor, add_adapter_attention, project_heads
from poseadapter.backbones import random_parts
from poseadapter.backbones.denoiser import AdapterShape, Denoiser
from poseadapter.backbones.latents import LatentFormat
from poseadapter.backbones.model_factory import ModelFactory
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.recipe import GuidanceConfig, SamplingRecipe, ScheduleConfig
from poseadapter.backbones.text import TextEmbeddings, get_unpadded_token_counts
from poseadapter.backbones.text_encoding import Prompts, TextEncoding
from poseadapter.backbones.training_support import TrainingSupport


class Flux1LayoutAttnProcessor(LayoutAttnProcessor):
    stock_classes = (FluxAttnProcessor,)

    def __call__(self, attn, image, text, attention_mask, rotary, layout=None):
        """In a single-stream block, `image` holds the text tokens too, and the block has the output projection."""
        if layout is None:
            return self.original(attn, image, text, attention_mask, rotary)
        heads, image_query = attn.heads, self.compute_query(attn, image)
        query, key = image_query, project_heads(image, attn.to_k, heads, attn.norm_k)
        value = project_heads(image, attn.to_v, heads)
        if text is not None:
            query = torch.cat([project_heads(text, attn.add_q_proj, heads, attn.norm_added_q), query], dim=1)
            key = torch.cat([project_heads(text, attn.add_k_proj, heads, attn.norm_added_k), key], dim=1)
            value = torch.cat([project_heads(text, attn.add_v_proj, heads), value], dim=1)
        query, key = (apply_rotary_emb(tensor, rotary, sequence_dim=1) for tensor in (query, key))
        attended = self.compute_attention(query, key, value, layout.mask)
        output = self.project_output(attn, add_adapter_attention(attended[:, -image.shape[1] :], image_query, layout))
        return output if text is None else (output, attn.to_add_out(attended[:, : text.shape[1]]))

    def list_positional_names(self, attn):
        return ["hidden_states", "encoder_hidden_states", "attention_mask", "image_rotary_emb"]

    def project_output(self, attn, attended):
        return attended if attn.pre_only else attn.to_out[0](attended)


class Flux1LatentFormat(LatentFormat):
    def pack(self, latents):
        return rearrange(latents, "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2)

    def unpack(self, packed, grid):
        return rearrange(packed, "b (h w) (c y x) -> b c (h y) (w x)", h=grid[0], y=2, x=2)

    def to_output_latents(self, vae, latents):
        return self.pack(latents)


class Flux1Denoiser(Denoiser):
    processor_class = Flux1LayoutAttnProcessor
    text_first = True

    def get_shape(self, transformer):
        config = transformer.config
        block_count = config.num_layers + config.num_single_layers
        return AdapterShape(
            block_count, config.num_attention_heads, config.attention_head_dim, config.pooled_projection_dim
        )

    def list_injection_points(self, transformer):
        double = [InjectionPoint(block, (block.attn,)) for block in transformer.transformer_blocks]
        single = [InjectionPoint(block, (block.attn,), True) for block in transformer.single_transformer_blocks]
        return double + single

    def get_patch_size(self, transformer):
        return 2

    def get_latent_channels(self, transformer):
        return transformer.config.in_channels // 4

    def predict_velocity(self, transformer, x_t, sigma, conditioning, **options):
        grid, latents = (x_t.shape[2] // 2, x_t.shape[3] // 2), BACKBONE.latents
        positions = FluxPipeline._prepare_latent_image_ids(1, *grid, x_t.device, x_t.dtype)
        arguments = self.prepare_arguments(transformer, conditioning, options)
        output = transformer(latents.pack(x_t), timestep=sigma, img_ids=positions, **arguments).sample
        return latents.unpack(output, grid)

    def parse_arguments(self, transformer, arguments):
        _, height, width = (arguments["img_ids"].amax(0).long() + 1).tolist()
        return TextEmbeddings(arguments["encoder_hidden_states"], arguments["pooled_projections"]), (height, width), 0

    def build_text_arguments(self, text):
        positions = text.tokens.new_zeros(text.tokens.shape[1], 3)
        return {"encoder_hidden_states": text.tokens, "pooled_projections": text.pooled, "txt_ids": positions}


class Flux1TextEncoding(TextEncoding):
    def encode_batch(self, encoders, prompts, options):
        texts = list(prompts.texts), list(prompts.texts_2 or prompts.texts)
        return TextEmbeddings(*encoders.encode_prompt(*texts, max_sequence_length=options.max_sequence_length)[:2])

    def count_tokens(self, encoders, texts):
        return [len(encoders.tokenizer_2(text).input_ids) for text in texts]

    def encode_regions(self, encoders, captions, options):
        rows = self.encode_prompts(encoders, Prompts(tuple(captions)), options).split_rows()
        return [
            row.select_tokens(get_unpadded_token_counts(count, row.tokens.shape[1]))
            for row, count in zip(rows, self.count_tokens(encoders, captions), strict=True)
        ]

    def encode_captions(self, encoders, captions):
        return encoders._get_clip_prompt_embeds(list(captions))


class Flux1Recipe(SamplingRecipe):
    defaults = {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256, "guide_strength": 0.25}
    distilled_defaults = {}

    def is_distilled(self, name):
        return True

    def resolve_schedule(self, scheduler, requested, token_count):
        step_count, sigmas, _ = requested
        sigmas = sigmas or np.linspace(1.0, 1 / step_count, step_count)
        return ScheduleConfig(step_count, sigmas, calculate_shift(token_count))

    def parse_guidance(self, arguments, is_distilled):
        has_negative = arguments["negative_prompt"] is not None or arguments["negative_prompt_embeds"] is not None
        return GuidanceConfig(arguments["true_cfg_scale"], is_enabled=has_negative)


class Flux1TrainingSupport(TrainingSupport):
    lora_targets = "attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"

    def serialize_text(self, pipe, row):
        return {"tokens": row.tokens[0], "pooled": row.pooled[0]}

    def deserialize_texts(self, pipe, entries, max_sequence_length, merge):
        return TextEmbeddings.stack([TextEmbeddings(entry["tokens"][None], entry["pooled"][None]) for entry in entries])


class Flux1ModelFactory(ModelFactory):
    sizes = {"tiny": {"double": 1, "single": 2, "heads": 2, "clip": (16, 2), "t5": (48, 32, 1), "vae": "tiny"}}

    def create_components(self, size, **transformer_options):
        tokenizer, (t5, t5_tokenizer) = random_parts.build_clip_tokenizer(), random_parts.build_t5(*size["t5"])
        config = {
            "num_layers": size["double"],
            "num_single_layers": size["single"],
            "num_attention_heads": size["heads"],
            "attention_head_dim": 16,
            "axes_dims_rope": (4, 6, 6),
            "joint_attention_dim": size["t5"][0],
            "pooled_projection_dim": size["clip"][0],
        }
        return {
            "transformer": FluxTransformer2DModel(**config | transformer_options),
            "scheduler": FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            "vae": random_parts.build_vae(size["vae"], scaling_factor=0.3611, shift_factor=0.1159),
            "text_encoder": CLIPTextModel(random_parts.build_clip(tokenizer, *size["clip"]).config),
            "text_encoder_2": t5,
            "tokenizer": tokenizer,
            "tokenizer_2": t5_tokenizer,
        }


BACKBONE = Backbone(
    name="flux1",
    pipeline_class=FluxPipeline,
    output_class=FluxPipelineOutput,
    transformer_class=FluxTransformer2DModel,
    denoiser=Flux1Denoiser(),
    text=Flux1TextEncoding(),
    latents=Flux1LatentFormat(),
    recipe=Flux1Recipe(),
)
TRAINING_SUPPORT, MODEL_FACTORY, ORIGINAL_LAYER_NAMES = Flux1TrainingSupport(), Flux1ModelFactory(), {}
