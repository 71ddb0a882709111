"""Prompts with their completions, and chats, in the layouts that data sets are published in."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from seqloom.errors import InputError, quoted, refuse, saying_things_once
from seqloom.formats.json_records import flatten_record, holds_json, read_records
from seqloom.formats.kinds import TABLES, Kind, kind_of
from seqloom.formats.tables import Columns, read_every_row
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.records import read_parquet
from seqloom.formats.text import normalise_text

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input")
_COMPLETIONS = ("completion", "response", "output", "answer")
_FOLLOWING = ("instruction", "question", "input", "context")
"""Those that are not the prompt follow it, as in Alpaca and Dolly."""
_SYSTEM_PROMPTS = (SYSTEM, "system_prompt", "system prompt")
_ROLES = {
    **dict.fromkeys([SYSTEM, "developer"], SYSTEM),
    **dict.fromkeys([USER, "human"], USER),
    **dict.fromkeys([ASSISTANT, "gpt", "model", "bot"], ASSISTANT),
}
_FURTHER = *((name,) for name in _FOLLOWING), _SYSTEM_PROMPTS
_MOST_PROBLEMS = 10_000
_SHORTEST_PART = 20  # characters, which a prompt does not contain by chance


class Message(NamedTuple):
    role: str
    content: str


Chat = tuple[Message, ...]


class _Malformed(Exception):
    """It says what is wrong with a record."""


def holds_chats(path: str, encoding: str) -> bool:
    """Tell by the keys of a file's first record, or by its header."""
    with suppress(InputError), saying_things_once(silent=True):  # the file's reader will say why
        for _, record in _records(path, encoding):
            if isinstance(record, list):
                return any(map(_is_message, record))
            keys = set(flatten_record(record, path) if isinstance(record, dict) else ())
            return bool(keys & {*_CHATS} or (keys & {*_PROMPTS} and keys & {*_COMPLETIONS}))
    return False


def read_chats(path: str, encoding: str) -> Iterator[tuple[int, Chat]]:
    """Yield each record up to its last answer, after its line. Faults are named at the end."""
    return _read(path, encoding, is_answered=True)


def read_prompts(path: str, encoding: str) -> Iterator[tuple[int, Chat]]:
    """Do the same for records that are to be answered. An answer that ends one is left out."""
    return _read(path, encoding, is_answered=False)


def as_prompt(record: Any, where: str) -> Chat:
    """Take a text, a list of messages, or an object as a file would have it."""
    try:
        return _chat_in(record, where, is_answered=False)
    except _Malformed as fault:
        raise InputError(f"{where}: {fault}") from fault


def _read(path: str, encoding: str, is_answered: bool) -> Iterator[tuple[int, Chat]]:
    problems: list[str] = []
    for number, record in _records(path, encoding, is_answered):
        where = f"{path}, line {number}"
        try:
            yield number, _chat_in(record, where, is_answered)
        except _Malformed as fault:
            problems.append(f"{where}: {fault}")
        if len(problems) == _MOST_PROBLEMS:
            break
    refuse(problems)


def _records(path: str, encoding: str, is_answered: bool = True) -> Iterator[tuple[int, Any]]:
    if kind_of(path) == Kind.PARQUET:
        yield from read_parquet(path)
    elif kind_of(path) != Kind.WORKBOOK and holds_json(path, encoding):
        records = read_records(path, encoding, str)
        for number, record in records:
            if number == 1 and _is_message(record):  # a document of one chat has been unwrapped
                record = [record, *(message for _, message in records)]
            yield number, record
    elif kind_of(path) in TABLES:
        roles = {"prompt": _PROMPTS} | ({"completion": _COMPLETIONS} if is_answered else {})
        columns, layout = Columns(roles, _FURTHER), Layout()
        for line, cells in read_every_row(path, encoding, columns, None, layout):
            if not columns.locate(layout.names):
                raise InputError(f"{path} has no header that names {columns}")
            yield line, dict(zip([*roles, *(x[0] for x in _FURTHER)], cells, strict=True))


def _is_message(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() in ({"role", "content"}, {"from", "value"})


def _chat_in(record: Any, where: str, is_answered: bool) -> Chat:
    given = record if isinstance(record, Mapping) else {"prompt": record}
    fields = {str(key).strip().casefold(): x for key, x in given.items() if x is not None}

    def take(keys: tuple[str, ...]) -> Any:
        return next((fields.pop(key) for key in keys if key in fields), None)

    names = quoted(list(fields))
    if (chat := take(_CHATS)) is not None:
        messages = _messages(chat, "", where)
    elif (prompt := take(_PROMPTS if is_answered else (*_PROMPTS, "text"))) is not None:
        messages = _messages(prompt, USER, where)
        for key in _FOLLOWING if messages else ():
            more, asked = _text(fields.get(key, "")), messages[-1].content
            # A set may keep the parts that its `prompt` was put together from.
            is_part = more == prompt if len(more) < _SHORTEST_PART else more in asked
            if more.strip() and not is_part:
                messages[-1] = Message(USER, f"{asked}\n\n{more}")
        if (completion := take(_COMPLETIONS)) is not None and is_answered:
            messages += _messages(completion, ASSISTANT, where)
    else:
        raise _Malformed(f"the record has no `prompt` and no `messages` (its keys are {names})")
    if (system := _text(take(_SYSTEM_PROMPTS) or "")) and messages and messages[0].role != SYSTEM:
        messages.insert(0, Message(SYSTEM, system))

    while messages and (messages[-1].role == ASSISTANT) != is_answered:
        messages.pop()
    if not messages:
        wanted = "`completion` and no turn of the assistant" if is_answered else "prompt"
        raise _Malformed(f"the record has no {wanted} (its keys are {names})")
    if is_answered and all(message.role == ASSISTANT for message in messages):
        raise _Malformed("the record has nothing that the assistant answers")
    if is_answered and any(x.role == ASSISTANT and not x.content.strip() for x in messages):
        raise _Malformed("an answer is empty")
    return tuple(messages)


def _messages(value: Any, role: str, where: str) -> list[Message]:
    """Read a list of messages or, if they have a `role`, the text of one."""
    if role and not (isinstance(value, list) and all(isinstance(x, Mapping) for x in value)):
        return [Message(role, _text(value))]
    if not isinstance(value, list) or not all(isinstance(x, Mapping) for x in value):
        raise _Malformed("the messages must be a list of objects with `role` and `content`")
    messages = []
    for number, message in enumerate(value, 1):
        fields = flatten_record(message, where)
        name = str(fields.get("role") or fields.get("from")).strip().casefold()
        if name not in _ROLES or fields.get("tool_calls") or fields.get("function_call.name"):
            fault = "calls a tool" if name in _ROLES else f"has the role {name[:40]!r}"
            raise _Malformed(
                f"message {number} {fault}; only texts of system, user and assistant are read"
            )
        content = next((fields[x] for x in ("content", "value", "text") if fields.get(x)), None)
        if content is None and "" not in fields.values():
            raise _Malformed(f"message {number} has no `content`")
        messages.append(Message(_ROLES[name], _text(content or "")))
    return messages


def _text(value: Any) -> str:
    """Take a text, a number, or the parts that some interfaces cut a text into."""
    match value:
        case str():
            return normalise_text(value.encode(errors="replace").decode()).replace("\r\n", "\n")
        case bool():
            return str(value).lower()
        case int() | float():
            return str(value)
        case [{"type": "text", "text": str()}, *_] if all(
            isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in value
        ):
            return _text("".join(part["text"] for part in value))
    raise _Malformed(f"{str(value)[:40]} is not text; write it as a string")
