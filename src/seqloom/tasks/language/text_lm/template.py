"""How a chat becomes one text: by a template in Jinja, which may be a stranger's."""

import json
import re
from collections.abc import Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

from jinja2 import TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from pydantic import Field

from seqloom.data.records import Record
from seqloom.errors import InputError
from seqloom.formats.chats import Chat

PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""For a model that has none. It needs no token but the one that ends an answer."""

LONGEST_TEMPLATE = 100_000

_MARKS_OF_ANSWERS = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")  # they are transformers' own
_FUEL = 1_000_000
_FUEL_A_CHARACTER = 200
_COSTLY = (nodes.BinExpr, nodes.Call, nodes.Concat, nodes.Const, nodes.Filter)


@dataclass(frozen=True)
class ChatFormat(Record):
    file_name = "chat.json"

    template: Annotated[str, Field(max_length=LONGEST_TEMPLATE)]
    bos_token: str
    eos_token: str
    """It ends an answer."""
    stop_tokens: tuple[str, ...] = ()
    """The others at which generating stops."""
    answers: bool = False
    """Whether the model answers a prompt, or goes on with its text."""

    def render(self, chat: Chat, asks: bool) -> str:
        """Write the chat and, if it `asks`, the beginning of an answer."""
        size = sum(len(message.content) + 100 for message in chat)
        try:
            return _compiled(self.template).render(
                messages=[message._asdict() for message in chat],
                add_generation_prompt=asks,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                seqloom_meter=_Meter(_FUEL + _FUEL_A_CHARACTER * size),
            )
        except Exception as error:  # a template can raise whatever Python does
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            raise InputError(f"the model's chat template fails: {reason}") from error


class _Meter:
    """Jinja's sandbox keeps a template from the machine, and this keeps it from running on."""

    def __init__(self, fuel: int) -> None:
        self._fuel = fuel

    def _spend(self, amount: int) -> None:
        self._fuel -= 1 + amount
        if self._fuel < 0:
            raise TemplateError("it does too much work")


def _size(value: Any) -> int:
    """A number may become a length, as in padding."""
    return len(value) if isinstance(value, Sized) else abs(value) if type(value) is int else 0


@pass_context
def _metered(context: Context, value: Any) -> Any:
    context.parent["seqloom_meter"]._spend(_size(value))
    return value


class _Metering(NodeTransformer):
    """Charges for each value that is made, and for each that is written or gone through."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        call = getattr(node, "call", None)
        node = self.generic_visit(node)
        if call and isinstance(node, nodes.CallBlock):  # that must stay a call
            node.call = call
        if isinstance(node, nodes.For):
            node.iter = self._charged(node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = list(map(self._charged, node.nodes))
        return self._charged(node) if isinstance(node, _COSTLY) else node

    def _charged(self, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "metered", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """These are charged beforehand, as their results can be vast."""
        cost = _size(left) * _size(right) if operator == "*" else _size(left) ** min(right, 64)
        context.parent["seqloom_meter"]._spend(int(cost))
        return super().call_binop(context, operator, left, right)


def _raise(message: str) -> None:
    raise TemplateError(message)


def _as_json(value: Any, indent: int | None = None, **_others: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


@lru_cache(maxsize=4)
def _compiled(template: str) -> Any:
    """Its options and functions are those that transformers gives a template, but for the date."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters |= {"metered": _metered, "tojson": _as_json}
    sandbox.globals = {x: sandbox.globals[x] for x in ("dict", "namespace", "range")}
    source = _MARKS_OF_ANSWERS.sub(lambda x: x[1] + ("endif" if x[2] else "if true"), template)
    tree = _Metering().visit(sandbox.parse(source)).set_environment(sandbox)
    return sandbox.from_string(tree, {"raise_exception": _raise})
