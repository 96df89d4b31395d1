"""Tiny random transformers models, saved in folders that stand in for a download."""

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
