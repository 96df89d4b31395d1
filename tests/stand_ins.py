"""Tiny random transformers models, saved in folders that stand in for a download."""

import json
import string
from pathlib import Path

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": 256, "initializer_range": 0.3}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def save_encoder(folder):
    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained(folder)


def save_chat_model(folder):
    """One token in eight ends a reply, so replies are short."""
    config = hf.LlamaConfig(**SIZES, eos_token_id=list(range(0, 256, 8)))
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)


def word_pieces(**options):
    """A BERT tokenizer that spells words out."""
    characters = string.ascii_letters + string.digits + string.punctuation
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "no", *characters]
    pieces += [f"##{character}" for character in characters]
    return hf.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, **options)


def save_embedder(folder):
    """With the files that all-MiniLM-L6-v2 has."""
    save_encoder(folder)
    word_pieces().save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 48, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
    }
    Path(folder, "1_Pooling").mkdir()
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))


def save_text_classifier(folder, **options):
    config = hf.BertConfig(**SIZES, max_position_embeddings=64, **options)
    hf.BertForSequenceClassification(config).save_pretrained(folder)
    word_pieces().save_pretrained(folder)


def save_image_classifier(folder):
    config = hf.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=7)
    hf.ViTForImageClassification(config).save_pretrained(folder)
    hf.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
