"""Small models and a float64 oracle, shared by the inference, calibration and export tests."""

import itertools

import pytest
import torch
from torch import nn

import fp8autocast as fp8

SCHEMES = ["rowwise", "static"]


def llama(kind="Llama", **changes):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    sizes |= dict(num_key_value_heads=1, head_dim=16, max_position_embeddings=128, initializer_range=0.1)
    tokens = dict(pad_token_id=0, bos_token_id=1, eos_token_id=None)
    config = getattr(transformers, f"{kind}Config")(**sizes | tokens | changes)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def saved_with_a_tokenizer(model, folder):
    """With one token for each ASCII character."""
    import tokenizers
    import transformers

    vocabulary = {chr(32 + number): number for number in range(96)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def tokens(seed=0, device="cpu", shape=(2, 24)):
    return torch.randint(2, 96, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def chain(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.Tanh())][:-1])


def frozen(model, scheme, batch, **options):
    if scheme == "static":
        fp8.calibrate(model, [batch], progress=False)
    fp8.quantize_model_fp8(model, scheme, **options)
    return model


def with_lora(model, targets="all-linear", name="default", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=options.pop("r", 8), lora_alpha=12, target_modules=targets, **options)
    peft.inject_adapter_in_model(config, model, name)
    for key, one in model.named_parameters():
        if f"lora_B.{name}" in key:
            nn.init.normal_(one, std=0.05)
    return model


def prepared(model, base, batch, **options):
    return fp8.convert(model if base == "converted" else frozen(model, base, batch), **options)


def rounded(values, amax):
    """To the nearest E4M3 number and back, in float64 and without torch's FP8 types."""
    scaled = (values.double() * 448 / amax).clamp(-448, 448)
    step = 2 ** (scaled.abs().log2().floor().clamp(min=-6) - 3)
    return (scaled / step).round() * step * amax / 448


def best_rounded(weight):
    """Each row's least wrong rounding, among those that put its amax on an E4M3 number of the top octave."""
    weight, amax = weight.double(), weight.abs().double().amax(1, keepdim=True)
    tops = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    trials = torch.stack([rounded(weight, amax * 448 / top) for top in tops[tops > 224]])
    return trials[(trials - weight).square().sum(2).argmin(0), torch.arange(len(weight))]


def snapshot(model):
    return [type(one) for one in model.modules()], {
        k: v.flatten().view(torch.uint8).tolist() for k, v in model.state_dict().items()
    }


def in_transformers(folder):
    pytest.importorskip("compressed_tensors")
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model
