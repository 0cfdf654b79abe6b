"""A record as a text or a chat. It may hold text, OpenAI's messages, ShareGPT, Alpaca, or prompt and completion."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

from ..inference.plan import CalibrationError
from ..text import some

FIELDS = "text", "messages", "conversations", "conversation", "instruction", "prompt"  # the first with a value counts
_CHATS = FIELDS[1:4]
_ANSWERS = "completion", "response", "output", "chosen"
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}  # ShareGPT's


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any = None
    needs_template: bool = True  # an instruction and its answer make sense without one


def _parsed(value: Any) -> Any:
    """Tables hold lists as JSON, and OpenAI's tool calls their arguments. Templates want the objects."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _text_of(content: Any) -> str:
    """Many templates pass over content that comes in parts. Images and sound are left out."""
    if isinstance(content, list):
        return "\n".join(
            filter(None, (_text_of(part.get("text") if isinstance(part, dict) else part) for part in content))
        )
    if isinstance(content, dict):
        return json.dumps(content, ensure_ascii=False)
    return "" if content is None else str(content)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _parsed(function.get("arguments") or {})
    return (
        {"type": "function"} | (call if "function" in call else {}) | {"function": function | {"arguments": arguments}}
    )


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in turn.items() if value is not None and name not in ("from", "value")}
    role, content = turn.get("role") or turn["from"], turn.get("content") or turn.get("value")
    if role == "function_call":
        role, content, calls = "assistant", "", _parsed(content)
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = [*map(_tool_call, calls)]
    return message | {"role": _ROLES.get(role.lower(), role.lower()), "content": _text_of(content)}


def _chat(turns: Any, record: dict[str, Any], field: str, where: str) -> Chat:
    try:
        messages = [*map(_message, turns)]
    except (AttributeError, KeyError, TypeError):
        raise CalibrationError(
            f"{where} holds a {type(turns).__name__} in {field!r}; it needs text, or a list of messages "
            'that each have a "role" and a "content", or a "from" and a "value".'
        ) from None
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text_of(record["system"])})
    return Chat(messages, _parsed(record.get("tools")) or None)


def _with_answer(record: dict[str, Any], field: str, where: str) -> str | Chat:
    question, answer = record[field], next((record[name] for name in _ANSWERS if record.get(name) is not None), "")
    if field == "prompt" and not isinstance(question, list) and not isinstance(answer, list):
        return _text_of(question) + _text_of(answer)  # as TRL joins them
    if field == "instruction":
        question = "\n".join(filter(None, (_text_of(question), _text_of(record.get("input")))))
    history = _parsed(record.get("history")) if field == "instruction" else None
    earlier = (
        [content for pair in history if isinstance(pair, list) for content in pair] if isinstance(history, list) else []
    )
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(earlier)]
    for role, part in (("user", question), ("assistant", answer)):
        turns += part if isinstance(part, list) else [{"role": role, "content": part}] * (part != "")
    return _chat(turns, record, field, where)._replace(needs_template=field == "prompt")


def _has_text(example: str | Chat) -> bool:
    if isinstance(example, str):
        return bool(example.strip())
    return any(
        message["content"].strip() or "tool_calls" in message
        for message in example.messages
        if message["role"] != "system"
    )


def example_in(record: Any, field: str | None, where: str) -> str | Chat:
    if not isinstance(record, dict):
        record, field = {"text": record}, "text"  # an array of strings, or of chats
    present = [name for name in ([field] if field else FIELDS) if name in record]
    if not present:
        wanted = repr(field or "text")
        raise CalibrationError(f"{where} has no field {wanted}, only {some(record) or 'none'}; name one with --field.")
    name = next((key for key in present if record[key]), present[0])
    if field is None and name in ("instruction", "prompt"):
        example = _with_answer(record, name, where)
    else:
        value = _parsed(record[name]) if name in _CHATS else record[name]
        example = value or "" if isinstance(value, str) or value is None else _chat(value, record, name, where)
    if not _has_text(example):
        raise CalibrationError(f"{where} has no text in {name!r}; remove it, or name another field with --field.")
    return example


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _through_template(chat: Chat, tokenizer: Any, where: str) -> str:
    """Some templates take content only as a string, and some only in parts. Either may drop the other in silence."""
    said = [message["content"].strip() for message in chat.messages if message["content"].strip()]
    reason = "its text is left out"
    for messages in (chat.messages, [*map(_in_parts, chat.messages)]):
        try:
            text = tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False)
        except Exception as error:  # a template may raise anything
            reason = str(error) if messages is chat.messages else reason
        else:
            if not said or any(content in text for content in said):
                return text
    raise CalibrationError(f"{where} does not fit the model's chat template ({reason}).")


def as_text(example: str | Chat, tokenizer: Any, end: str, where: str = "A chat") -> str:
    """`end` closes what no template does. Without a template, a chat has one line for each message."""
    if isinstance(example, str):
        text = example + end
    elif getattr(tokenizer, "chat_template", None):
        text = _through_template(example, tokenizer, where)
    else:
        text = "\n".join(f"{message['role']}: {message['content']}" for message in example.messages) + end
    # JSON can spell half a surrogate pair, which tokenizers refuse.
    return text.encode("utf-8", "replace").decode().replace("\r\n", "\n")
