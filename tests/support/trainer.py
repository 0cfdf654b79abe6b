"""A tiny run of Hugging Face's Trainer."""

import pytest
import torch
import transformers

from fp8autocast.integrations.huggingface import FP8Callback

TOKENS = torch.randint(64, (16, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row, "unused": "dropped by signature"} for row in TOKENS]


def llama(lora=False, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2} | config
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, attn_implementation="eager", **sizes))
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model


def save_with_tokenizer(model, folder):
    """A word is one of the letters a to h."""
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: index for index, word in enumerate(["?", "<end>", *"abcdefgh"])}
    words |= {f"<{index}>": index for index in range(len(words), model.config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def trainer(
    folder, *, model=None, lora=False, recipe=None, group=None, callback=True, rebuilt=False, kind=None, **arguments
):
    defaults = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    defaults |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "label_names": ["labels"]}
    return (kind or transformers.Trainer)(
        **({"model_init": lambda: llama(lora)} if rebuilt else {"model": model or llama(lora)}),
        args=transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=[FP8Callback(recipe, group=group)] if callback else [],
    )


def trained(folder, resume=None, **options):
    one = trainer(folder, **options)
    one.train(resume_from_checkpoint=resume and str(resume))
    return one.model
