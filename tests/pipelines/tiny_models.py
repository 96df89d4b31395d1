"""Small random models with their tokenizers and image processors, to be saved in a folder."""

import torch
import transformers as hf
from stand_ins import SIZES, word_pieces

TEXT_MODELS = {
    "bert": {},
    "distilbert": {"hidden_dim": 32},
    "roberta": {"pad_token_id": 0, "type_vocab_size": 1},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
    "modernbert": {"num_hidden_layers": 2, "local_attention": 8, "pad_token_id": 0},
    "convbert": {"embedding_size": 32},  # its convolutions read the padding
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "eos_token_id": 3, "init_std": 0.3},
    "t5": {"d_kv": 16, "d_ff": 32, "eos_token_id": 3, "decoder_start_token_id": 0},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0},
    "gpt2": {},  # it has no padding token
}
RESNET = {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 6}
DETR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
DETR |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SQUARE, EDGES = {"height": 32, "width": 32}, {"shortest_edge": 48, "longest_edge": 80}


def save_text_model(folder, kind, auto, labels=2):
    sizes = SIZES | {"max_position_embeddings": 66, "num_labels": labels} | TEXT_MODELS[kind]
    auto.from_config(hf.AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    names = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    word_pieces(model_max_length=64, model_input_names=names).save_pretrained(folder)


def _saver(auto, kind, sizes, processor, **settings):
    def save(folder):
        model = auto.from_config(hf.AutoConfig.for_model(kind, num_labels=7, **sizes))
        for weight in model.parameters():  # stock values give every class and query one score
            if weight.dim() > 1:
                torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        model.save_pretrained(folder)
        getattr(hf, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)

    return save


def _classifier(*arguments, **settings):
    return _saver(hf.AutoModelForImageClassification, *arguments, **settings)


def _detector(*arguments, **settings):
    return _saver(hf.AutoModelForObjectDetection, *arguments, **settings)


def _backbone(*stages, **sizes):
    return {"backbone_config": hf.ResNetConfig(**RESNET | sizes, out_features=list(stages))}


_ONE_STAGE = {"hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
_PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
IMAGE_CLASSIFIERS = {
    "resnet": _classifier("resnet", RESNET, "ConvNext", size={"shortest_edge": 32}),
    "any_shape": _classifier("resnet", RESNET, "Bit", size=EDGES, do_center_crop=False),
    "padding_crop": _classifier("resnet", RESNET, "MobileViT", size=25, crop_size=SQUARE),
    "nearest": _classifier("resnet", RESNET, "EfficientNet", size=SQUARE, resample=0),
    "poolformer": _classifier("resnet", RESNET, "PoolFormer", size=32, crop_size=SQUARE),
    "levit": _classifier("resnet", RESNET, "Levit", size=32, crop_size=SQUARE),
    "deit": _classifier("deit", _PATCHES, "DeiT", size=37, crop_size=SQUARE),
    "dinov2": _classifier("dinov2", _PATCHES | {"image_size": 48}, "Bit", size=36, crop_size=32),
}
DETECTORS = {
    "detr": _detector("detr", DETR | _backbone("stage2"), "Detr", size=EDGES),
    "padded": _detector(
        "detr",
        DETR | _backbone("stage1", **_ONE_STAGE),
        "Detr",
        size=EDGES,
        pad_size={"height": 80, "width": 80},
    ),
    "conditional_detr": _detector(
        "conditional_detr", DETR | _backbone("stage2"), "ConditionalDetr", size=EDGES
    ),
    "yolos": _detector(
        "yolos", SIZES | {"image_size": [32, 48], "num_detection_tokens": 5}, "Yolos", size=EDGES
    ),
    "rt_detr": _detector(
        "rt_detr",
        DETR
        | _backbone("stage1", "stage2")
        | {"encoder_in_channels": [8, 16], "feat_strides": [4, 8], "encode_proj_layers": [1]}
        | {"encoder_hidden_dim": 32, "decoder_in_channels": [32, 32], "num_feature_levels": 2},
        "RTDetr",
        size=SQUARE,
    ),
}
