import json

import pyarrow
import pytest
from pyarrow import parquet

from seqloom import InputError
from seqloom.formats.chats import holds_chats, read_chats, read_prompts

pytestmark = pytest.mark.quick

ASKED, ANSWER = 'Add, "please":\n\n1 + 2', "3"
CHAT = (("user", ASKED), ("assistant", ANSWER))
USER, ASSISTANT = ({"role": role, "content": content} for role, content in CHAT)
LAYOUTS = [
    {"prompt": ASKED, "completion": ANSWER},
    {"Prompt": ASKED.replace("\n", "\r\n"), "Response": 3, "id": 7},
    {"question": ASKED, "answer": ANSWER, "context": None},
    {"input": ASKED, "output": ANSWER},
    {"instruction": 'Add, "please":', "input": "1 + 2", "output": ANSWER, "text": "all of it"},
    {"instruction": 'Add, "please":', "question": "1 + 2", "answer": ANSWER},
    {"instruction": 'Add, "please":', "input": "", "context": "1 + 2", "answer": ANSWER},
    {"instruction": ASKED, "context": "", "response": ANSWER},
    {"messages": [USER, ASSISTANT]},
    {"messages": [USER, ASSISTANT, USER], "prompt": ASKED},
    {"prompt": [USER], "completion": [ASSISTANT]},
    {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]},
    {"messages": [{"role": "User", "content": [{"type": "text", "text": ASKED}]}, ASSISTANT]},
    [USER, ASSISTANT],
]


def written(tmp_path, *records):
    path = tmp_path / "chats.jsonl"
    path.write_text("\n\n".join(map(json.dumps, records)))
    return str(path)


@pytest.mark.parametrize("record", LAYOUTS)
def test_every_layout_gives_the_same_chat(record, tmp_path):
    path = written(tmp_path, record, record)
    assert holds_chats(path, "utf-8")
    assert [chat for _, chat in read_chats(path, "utf-8")] == [CHAT, CHAT]
    assert next(read_prompts(path, "utf-8"))[1][-1] == CHAT[0]


def test_documents_and_tables_hold_chats_too(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(LAYOUTS[:1], indent=2))
    (tmp_path / "a.csv").write_text('id;Answer;Question\n1;3;"Add, ""please"":\n\n1 + 2"\n')
    (tmp_path / "b.csv").write_text('input,output\n"Add, ""please"":\n\n1 + 2",3\n')
    (tmp_path / "c.csv").write_text('input,context,output\n"Add, ""please"":",1 + 2,3\n')
    (tmp_path / "b.json").write_text(json.dumps({"messages": [USER, ASSISTANT]}))
    parquet.write_table(pyarrow.table({"messages": [[USER, ASSISTANT]]}), tmp_path / "a.parquet")
    for path in map(str, tmp_path.iterdir()):
        assert holds_chats(path, "utf-8")
        assert [chat for _, chat in read_chats(path, "utf-8")] == [CHAT]


def test_text_is_not_taken_for_chats(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na dog,1\n")
    (tmp_path / "a.txt").write_text("question\tanswer\n")
    (tmp_path / "a.jsonl").write_text('{"text": "a", "prompt": "b"}\n')
    assert not any(holds_chats(str(path), "utf-8") for path in tmp_path.iterdir())


def test_a_system_prompt_comes_first(tmp_path):
    path = written(tmp_path, LAYOUTS[0] | {"system": "Be brief."})
    assert next(read_chats(path, "utf-8"))[1] == (("system", "Be brief."), *CHAT)
    (table := tmp_path / "a.csv").write_text("system_prompt,question,response\nBe brief.,a,b\n")
    assert next(read_chats(str(table), "utf-8"))[1][0] == ("system", "Be brief.")


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"prompt": "a"}, "no `completion`"),
        ({"promt": "a", "completion": "b"}, "no `prompt` and no `messages` .*'promt'"),
        ({"prompt": "a", "completion": " "}, "an answer is empty"),
        ({"prompt": "a", "completion": ["b"]}, "is not text"),
        ({"prompt": "a", "completion": {"b": 1}}, "is not text"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": []}, "no turn of the assistant"),
        ({"messages": [ASSISTANT]}, "nothing that the assistant answers"),
        ({"messages": [{"role": "user"}, ASSISTANT]}, "message 1 has no `content`"),
        ({"messages": [USER, {"role": "tool", "content": "a"}]}, "message 2 has the role 'tool'"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{}]}]}, "calls a tool"),
    ],
)
def test_every_malformed_record_is_named_by_its_line(record, fault, tmp_path):
    path = written(tmp_path, LAYOUTS[0], record, record)
    with pytest.raises(InputError, match=f"chats.jsonl, line 3: .*{fault}.*\n.*line 5"):
        list(read_chats(path, "utf-8"))
