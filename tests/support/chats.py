"""Batches of uneven rows, and how a decoder treats them."""

import copy

import torch
from torch.nn.utils.rnn import pad_sequence

import fp8autocast as fp8
from tests.support.language_models import llama
from tests.support.zoo import error, gradients


def decoder(kind="Llama", device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    return llama(kind, **changes).to(device, dtype).train()


def chats(lengths=(23, 5, 11), side="right", device="cpu", seed=0, classes=96):
    """Every real token has a label."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(2, classes, (length,), generator=generator) for length in lengths]
    ids = pad_sequence(rows, True, 0, side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def counting(seed, device="cpu"):
    """Rows that count upwards, which a tiny model learns."""
    generator = torch.Generator().manual_seed(seed)
    batch = chats(torch.randint(8, 60, (6,), generator=generator).tolist(), device=device, seed=seed)
    ids = (batch["input_ids"][:, :1] + torch.arange(batch["labels"].shape[1], device=device)) % 94 + 2
    return batch | {"input_ids": ids * batch["attention_mask"], "labels": ids.where(batch["labels"] > 0, -100)}


def fit(model, batches, optimizer=None, accumulate=1, autocast=False):
    """Returns the losses."""
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.05), []
    torch.manual_seed(3)
    for count, batch in enumerate(batches, 1):
        with torch.autocast(model.device.type, torch.bfloat16, autocast), fp8.fp8_autocast():
            loss = model(**batch).loss
        loss.backward()
        losses.append(loss.item())
        if count % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def outcome(model, batch, recipe="rowwise", **more):
    """The loss and the gradients. Row scales make a token's rounding independent of its batch."""
    model.zero_grad()
    with fp8.fp8_autocast(recipe):
        loss = model(**batch, **more).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def in_high_precision(model, **options):
    """Converted, but for a spare layer only. So nothing magnifies last bits, and any real difference shows."""
    model = copy.deepcopy(model)
    model.base_model.spare = torch.nn.Linear(16, 16, device=model.device, dtype=model.dtype)
    return fp8.convert(
        model, filter_fn=lambda _, name: name.endswith("spare"), fuse=False, skip=_experts(model), **options
    )


def _experts(model):
    return (
        ["experts"]
        if any(layer.name.endswith("down_proj") and len(layer.shape) == 3 for layer in fp8.summary(model).layers)
        else []
    )


def largest_error(got, expected):
    assert got.keys() == expected.keys()
    scale = max(one.norm() for name, one in expected.items() if name != "loss" or len(expected) == 1)
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    return max(error(got[name], one) for name, one in expected.items() if one.norm() > 1e-4 * scale)
