"""Small models of many architectures, with random weights."""

import functools

import torch
import transformers
from model_check import Inputs, image, padded_text, translation
from torch import nn

TEXT = Inputs(padded_text, [(2, 7), (3, 19), (1, 1)])
TRANSLATION = Inputs(translation, [(2, 7, 5), (3, 12, 9), (1, 3, 1)])
ANY_IMAGE = Inputs(image, [(2, 96, 128), (3, 70, 67), (1, 64, 96)])
SQUARE_IMAGE = Inputs(image, [(2, 32, 32), (3, 32, 32), (1, 32, 32)])
WAVE = Inputs(
    lambda batch, length: {"input_values": torch.randn(batch, length)},
    [(2, 800), (3, 1111), (1, 400)],
)
SPEECH = Inputs(
    lambda batch, length: {
        "input_features": torch.randn(batch, 8, 40),
        "decoder_input_ids": torch.randint(4, 90, (batch, length)),
    },
    [(2, 5), (3, 9), (1, 1)],
)
SEQUENCE = Inputs(
    lambda batch, length: {"input": torch.randn(batch, length, 6)}, [(2, 7), (3, 12), (1, 1)]
)

# Each setting applies to the configurations that have it.
SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "embedding_size": 16,
    "max_position_embeddings": 64,
    "d_ff": 48,
    "d_kv": 8,
    "ffn_dim": 48,
    "num_decoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "image_size": 32,
    "patch_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "use_cache": False,
}


def randomized(model):
    """Redraws the weights so that every layer matters; stock ones leave many near zero."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.normal_(mean=0 if "bias" in name else 1, std=0.1)
        for module in model.modules():
            if getattr(module, "running_var", None) is not None:
                module.running_mean.normal_(std=0.1)
                module.running_var.uniform_(0.5, 1.5)
    return model.eval()


def small_config(kind, **settings):
    stock = transformers.AutoConfig.for_model(kind)
    names = {name: stock.attribute_map.get(name, name) for name in SMALL}
    shrunk = {names[name]: value for name, value in SMALL.items() if names[name] in vars(stock)}
    return transformers.AutoConfig.for_model(kind, **(shrunk | settings))


def hub(kind, head="AutoModel", **settings):
    """A builder for one of transformers' architectures."""
    return lambda: randomized(
        getattr(transformers, head).from_config(small_config(kind, **settings))
    )


causal = functools.partial(hub, head="AutoModelForCausalLM")
seq2seq = functools.partial(hub, head="AutoModelForSeq2SeqLM")
classifier = functools.partial(hub, head="AutoModelForImageClassification")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU()
            )

        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 16)])
        self.widen = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.up = nn.ModuleList([block(32, 8), block(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, pixel_values):
        full = self.down[0](pixel_values)
        half = self.down[1](nn.functional.max_pool2d(full, 2))
        quarter = self.down[2](nn.functional.avg_pool2d(half, 2))
        half = self.up[0](torch.cat([self.widen(quarter), half], 1))
        doubled = nn.functional.interpolate(half, scale_factor=2, mode="bilinear")
        return self.head(self.up[1](torch.cat([doubled, full], 1)))


def detr():
    backbone = small_config("resnet", **RESNET, out_features=["stage4"])
    return hub("detr", "AutoModelForObjectDetection", backbone_config=backbone, num_queries=5)()


RESNET = {"hidden_sizes": [16, 24, 32, 40], "depths": [1, 2, 1, 1]}
WAV2VEC = {
    "conv_dim": [16, 16, 16],
    "conv_kernel": [10, 3, 2],
    "conv_stride": [5, 4, 2],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "patch_size": 2}

ARCHITECTURES = {
    "bert": (hub("bert"), TEXT),
    "gpt2": (causal("gpt2"), TEXT),
    "llama": (causal("llama"), TEXT),
    "qwen3": (causal("qwen3"), TEXT),
    "t5": (seq2seq("t5"), TRANSLATION),
    "vit": (classifier("vit"), SQUARE_IMAGE),
    "dinov2": (hub("dinov2", image_size=56), SQUARE_IMAGE),
    "resnet": (classifier("resnet", **RESNET), ANY_IMAGE),
    "mobilenet_v2": (classifier("mobilenet_v2", depth_multiplier=0.25), SQUARE_IMAGE),
    "convnext": (classifier("convnext", **RESNET, patch_size=4, num_stages=4), ANY_IMAGE),
    "swin": (classifier("swin", **SWIN), SQUARE_IMAGE),
    "detr": (detr, ANY_IMAGE),
    "whisper": (
        hub("whisper", "AutoModelForSpeechSeq2Seq", num_mel_bins=8, max_source_positions=20),
        SPEECH,
    ),
    "wav2vec2": (hub("wav2vec2", "AutoModelForCTC", **WAV2VEC), WAVE),
    "lstm": (lambda: nn.LSTM(6, 10, 2, batch_first=True, bidirectional=True).eval(), SEQUENCE),
    "gru": (lambda: nn.GRU(6, 10, 2, batch_first=True).eval(), SEQUENCE),
    "unet": (
        lambda: randomized(UNet()),
        Inputs(image, [(2, 16, 24), (3, 28, 12), (1, 8, 8)]),
    ),
}

ARCHITECTURES |= {
    "roberta": (hub("roberta"), TEXT),
    "distilbert": (hub("distilbert", hidden_dim=48), TEXT),
    "albert": (hub("albert"), TEXT),
    "mistral": (causal("mistral", sliding_window=4), TEXT),
    "gemma2": (causal("gemma2", sliding_window=4), TEXT),
    "gpt_neox": (causal("gpt_neox"), TEXT),
    "bart": (seq2seq("bart"), TRANSLATION),
    "deit": (hub("deit"), SQUARE_IMAGE),
    "regnet": (classifier("regnet", **RESNET, groups_width=8), ANY_IMAGE),
    "hubert": (hub("hubert", **WAV2VEC), WAVE),
}
ARCHITECTURES |= {
    "electra": (hub("electra"), TEXT),
    "mpnet": (hub("mpnet"), TEXT),
    "deberta_v2": (hub("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"]), TEXT),
    "phi3": (causal("phi3"), TEXT),
    "opt": (causal("opt", word_embed_proj_dim=16), TEXT),
    "bloom": (causal("bloom"), TEXT),
    "marian": (seq2seq("marian", decoder_vocab_size=99), TRANSLATION),
    "beit": (hub("beit", use_relative_position_bias=True), SQUARE_IMAGE),
    "clip_vision": (hub("clip_vision_model"), SQUARE_IMAGE),
    "poolformer": (classifier("poolformer", **RESNET), ANY_IMAGE),
}
ARCHITECTURES |= {
    "modernbert": (hub("modernbert", cls_token_id=1, sep_token_id=2, local_attention=4), TEXT),
    "xlm_roberta": (hub("xlm-roberta"), TEXT),
    "qwen2": (causal("qwen2"), TEXT),
    "gemma3": (causal("gemma3_text", sliding_window=4), TEXT),
    "gptj": (causal("gptj", rotary_dim=4), TEXT),
    "falcon": (causal("falcon"), TEXT),
    "mt5": (seq2seq("mt5"), TRANSLATION),
    "mobilenet_v1": (classifier("mobilenet_v1", depth_multiplier=0.25), SQUARE_IMAGE),
    "swinv2": (classifier("swinv2", **SWIN), SQUARE_IMAGE),
    "wavlm": (hub("wavlm", **WAV2VEC), WAVE),
}
ARCHITECTURES |= {
    "roformer": (hub("roformer"), TEXT),
    "convbert": (hub("convbert"), TEXT),
    "olmo2": (causal("olmo2"), TEXT),
    "starcoder2": (causal("starcoder2"), TEXT),
    "cohere": (causal("cohere"), TEXT),
    "pegasus": (seq2seq("pegasus"), TRANSLATION),
    "siglip_vision": (hub("siglip_vision_model"), SQUARE_IMAGE),
    "convnextv2": (classifier("convnextv2", **RESNET, patch_size=4, num_stages=4), ANY_IMAGE),
    "yolos": (hub("yolos", image_size=[48, 64], num_detection_tokens=5), SQUARE_IMAGE),
    "data2vec_audio": (hub("data2vec-audio", **WAV2VEC | {"num_conv_pos_embeddings": 2}), WAVE),
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES |= {
    "qwen3_moe": (causal("qwen3_moe", **EXPERTS, moe_intermediate_size=16), TEXT),
    "gpt_oss": (causal("gpt_oss", **EXPERTS, sliding_window=4), TEXT),
    "xlnet": (hub("xlnet", d_head=8, d_inner=48, use_mems_eval=False), TEXT),
    "mpt": (causal("mpt"), TEXT),
    "squeezebert": (hub("squeezebert", embedding_size=32), TEXT),
    "lfm2": (causal("lfm2", layer_types=["conv", "full_attention"]), TEXT),
}
ARCHITECTURES |= {
    "megatron_bert": (hub("megatron-bert"), TEXT),
    "rembert": (hub("rembert", input_embedding_size=16), TEXT),
    "granite": (causal("granite", logits_scaling=2.0, residual_multiplier=0.5), TEXT),
    "stablelm": (causal("stablelm"), TEXT),
    "gpt_bigcode": (causal("gpt_bigcode"), TEXT),
    "blenderbot_small": (seq2seq("blenderbot-small"), TRANSLATION),
    "umt5": (seq2seq("umt5"), TRANSLATION),
    "ijepa": (hub("ijepa"), SQUARE_IMAGE),
    "focalnet": (
        classifier("focalnet", depths=[1, 1, 1, 1], embed_dim=8, patch_size=2),
        SQUARE_IMAGE,
    ),
    "unispeech_sat": (hub("unispeech-sat", **WAV2VEC), WAVE),
}
