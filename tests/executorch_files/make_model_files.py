"""Exports whole models with ExecuTorch, into a folder for run_corpus.py. Some are downloaded."""

import torch
import transformers as hf
from executorch.backends.webgpu.partitioner import WebGPUPartitioner
from exporting import Case, Model, main
from make_quantized_files import four_bit, quantized, static_int8
from torch import nn, randint, randn
from torch.export import Dim

LENGTH = {1: Dim("length", min=2, max=32)}
ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
ENCODER |= {"num_hidden_layers": 2, "initializer_range": 0.1}
TEXT = ENCODER | {"vocab_size": 100}


def _first_output(model, *names, **fixed):
    def call(self, *args):
        return self.model(**dict(zip(names, args)), **fixed)[0]

    return Model(call, model=model.eval())


def _case(model, steps, dynamic=None, atol=1e-3, **options):
    return Case(model, steps, dynamic, atol=atol, relative=True, **options)


def _image_case(model, size, batch=1, **options):
    return _case(_first_output(model, "pixel_values"), [(randn(batch, 3, size, size),)], **options)


def _text_case(model, **options):
    steps = []
    for length in (9, 32, 2):
        mask = torch.ones(2, length, dtype=torch.int64)
        mask[1, length // 2 + 1 :] = 0
        steps.append((randint(100, (2, length)), mask))
    model = _first_output(model, "input_ids", "attention_mask")
    return _case(model, steps, (LENGTH, LENGTH), **options)


def _decoder_case(model, **options):
    model = _first_output(model, "input_ids", use_cache=False)
    return _case(model, [(randint(100, (1, n)),) for n in (9, 32, 2)], (LENGTH,), **options)


def _llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2))


def _calibrated(model, size):
    """With the batch norms' statistics of real activations, so that outputs do not vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(randn(8, 3, size, size))
    return model


def _small_resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2])
    return _calibrated(hf.ResNetForImageClassification(config), 32)


def pretrained_resnet50() -> Case:
    return _image_case(hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), 224)


def pretrained_minilm() -> Case:
    return _text_case(hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))


def resnet_batch_of_three() -> Case:
    return _image_case(_small_resnet(), 32, batch=3, partitioners=[WebGPUPartitioner()])


def resnet_int8() -> Case:
    case = _image_case(_small_resnet(), 32, atol=3e-2)
    case.model = quantized(case.model, case.steps[0], static_int8())
    return case


def convnext() -> Case:
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
    config.layer_scale_init_value = 1.0
    return _image_case(hf.ConvNextModel(config), 32)


def mobilenet_v1() -> Case:
    model = hf.MobileNetV1Model(hf.MobileNetV1Config(depth_multiplier=0.25))
    return _image_case(_calibrated(model, 64), 64)


def swin() -> Case:
    config = hf.SwinConfig(image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 4])
    config.window_size = 4
    return _image_case(hf.SwinModel(config), 32)


def vit_forced_fp16() -> Case:
    model = hf.ViTModel(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8))
    return _image_case(model, 32, options={"force_fp16": True}, atol=3e-2)


def roberta_with_64_bit_integers() -> Case:
    model = hf.RobertaModel(hf.RobertaConfig(**TEXT))
    return _text_case(model, options={"downcast_64_bit": False})


def bert_without_a_delegate() -> Case:
    return _text_case(hf.BertModel(hf.BertConfig(**TEXT)), options=None)


def t5_encoder() -> Case:
    config = hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    return _text_case(hf.T5EncoderModel(config))


def gpt2() -> Case:
    config = hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, n_positions=32)
    return _decoder_case(hf.GPT2LMHeadModel(config))


def llama() -> Case:
    return _decoder_case(_llama())


def llama_4bit() -> Case:
    return _decoder_case(four_bit(_llama()))


def whisper_encoder() -> Case:
    config = hf.WhisperConfig(d_model=48, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=64)
    config.max_source_positions = 20
    model = _first_output(hf.WhisperModel(config).encoder, "input_features")
    return _case(model, [(randn(1, 80, 40),)])


def lstm() -> Case:
    return _case(nn.LSTM(8, 12, batch_first=True).eval(), [(randn(2, 5, 8),)])


if __name__ == "__main__":
    main(globals())
