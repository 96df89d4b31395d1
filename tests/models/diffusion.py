"""Small random diffusers pipelines, with every network exported and no op on the host.

Too slow for the default suite: scripts/test tests/models/diffusion.py
"""

import diffusers
import numpy as np
import torch
import transformers
from model_check import AUTO, assert_close
from torch.utils import _pytree as pytree
from zoo import randomized, small_config

from delegate.export import export


def move_to_gpu(module, **options):
    """Exports the module at its first call, for any batch, and runs that from then on."""
    programs, eager = [], module.forward

    def forward(*args, **kwargs):
        if not programs:
            module.forward, shapes = eager, torch.export.ShapesCollection()
            for x in pytree.tree_leaves((args, kwargs)):
                if isinstance(x, torch.Tensor) and x.dim() and len(x) > 1:
                    shapes[x] = {0: AUTO}
            programs.append(export(module, args, kwargs, shapes, fallback=False, **options))
            module.forward = forward
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, (args, kwargs))
        results = programs[0](*args, **kwargs)
        results = dict(results) if isinstance(results, dict) else results
        return pytree.tree_map_only(np.ndarray, torch.from_numpy, results)

    module.forward = forward


def autoencoder(**settings):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "latent_channels": 4}
    return randomized(diffusers.AutoencoderKL(**blocks, **sizes, **settings))


def clip():
    return randomized(transformers.CLIPTextModel(small_config("clip_text_model")))


def assert_same_pictures(pipeline, embed, networks, **options):
    """`embed(ids)` gives the pipeline's arguments for a batch of prompts."""

    def pictures(count):
        generator = torch.Generator().manual_seed(count)
        ids = torch.randint(3, 90, (count, 7), generator=generator)
        settings = {"height": 16, "width": 24, "num_inference_steps": 2, "output_type": "pt"}
        with torch.no_grad():
            images = pipeline(**embed(ids), **settings, generator=generator).images
            return images, pipeline.vae.encoder(images)

    pipeline.set_progress_bar_config(disable=True)
    expected = {count: pictures(count) for count in (2, 1)}
    for network in (*networks, pipeline.vae.decoder, pipeline.vae.encoder):
        move_to_gpu(network, **options)
    for count, results in expected.items():
        assert results[0].std() > 1e-2, "any answer would pass"
        for ours, theirs in zip(pictures(count), results):
            assert_close(ours.numpy(), theirs, 1e-3)


def test_stable_diffusion():
    text = clip()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    parts = autoencoder(), None, None, randomized(unet), scheduler, None, None
    pipeline = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)

    def embed(ids):
        wanted, unwanted = (text(x)["last_hidden_state"] for x in (ids, ids.flip(1)))
        return {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted}

    assert_same_pictures(pipeline, embed, [text, unet])


def test_flux():
    pooled, text = clip(), randomized(transformers.T5EncoderModel(small_config("t5")))
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    vae = autoencoder(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, *[None] * 4, randomized(transformer))

    def embed(ids):
        return {
            "prompt_embeds": text(ids)["last_hidden_state"],
            "pooled_prompt_embeds": pooled(ids)["pooler_output"],
        }

    assert_same_pictures(pipeline, embed, [pooled, text, transformer], narrow_float64=True)
