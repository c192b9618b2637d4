"""The example predicts the assistant's turns of a chat, and nothing else."""

import json
import pathlib
import re
import shutil
import types

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

from examples import flags, loading, packing, train
from examples.chats import ChatTemplate
from examples.records import Chat, Record, read_records
from examples.tokenizing import new_tokenizer
from tests.decoder import families
from tests.project.example_output import losses, refusal

pytestmark = pytest.mark.cpu

# TRL ships many models' own templates, and beside each a version with generation tags.
TEMPLATES = pathlib.Path(trl.__file__).parent / "chat_templates"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "<|eot_id|>", "<|end|>"]
SPECIAL += ["<|return|>", "<|call|>", "<|channel|>", "<|message|>"]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]


# The answers also occur in the questions, so that searching for them would find the wrong place.
MESSAGES = turns("Say 你好 😀", "你好 😀", "assistant\nAnd two?", "two")
WITH_CALL = [*turns("1?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
WITH_CALL += [{"role": "assistant", "content": "Two"}]


def published(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def files_with(source, stops=()):
    """The tokenizer starts each text with a token of its own, as Llama's and Gemma's do."""
    tokenizer = new_tokenizer("one two three\n" * 9)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>", "<table>"])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    files["generation_config.json"] = json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, stops)]})
    return {name: text.encode() for name, text in (files | {"chat_template.jinja": source}).items() if text}


def template_of(files):
    return ChatTemplate(types.SimpleNamespace(files=files, extras={}))


def marked(template, messages, tools=None):
    """Each document as text, with what is predicted in «»."""
    texts = []
    for ids, predicted in template.documents(Chat(1, messages, tools)):
        parts = np.split(ids, np.flatnonzero(np.diff(predicted)) + 1)
        spelt = [template.tokenizer.backend_tokenizer.decode(part.tolist(), False) for part in parts]
        texts.append("".join(f"«{text}»" if index % 2 else text for index, text in enumerate(spelt)))
    return texts


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("name", "stops", "expected"),
    [
        (
            "gemma3",
            [],
            "<s><start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\n«b<end_of_turn>»\n"
            "<start_of_turn>user\nb<end_of_turn>\n<start_of_turn>model\n«a<end_of_turn>»",
        ),
        ("mistral_7b_v0_3", [], "<s>[INST] a[/INST]« b</s>»[INST] b[/INST]« a</s>»"),
        # It closes the whole chat with a second token.
        (
            "phi3",
            ["<|end|>"],
            "<|user|>\na<|end|>\n<|assistant|>\n«b<|end|>»\n<|user|>\nb<|end|>\n<|assistant|>\n«a<|end|>»",
        ),
    ],
)
def test_turns_are_predicted_through_their_end_token_after_one_start_token(name, stops, expected):
    assert marked(template_of(files_with(published(name), stops)), turns(*"abba")) == [expected]


def test_each_turn_keeps_its_thinking_and_sees_none_of_the_earlier():
    messages = turns("a", "<think>\nhm\n</think>\n\nb", "c", "d")
    messages[3]["reasoning_content"] = "so"
    first = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert marked(template_of(files_with(published("qwen3"))), messages) == [
        f"{first}«<think>\nhm\n</think>\n\nb<|im_end|>»",
        f"{first}b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
        "«<think>\nso\n</think>\n\nd<|im_end|>»",
    ]


def test_a_template_that_ends_only_the_last_turn_with_its_stop_token_teaches_it_in_each():
    template = template_of(files_with(published("gptoss"), ["<|return|>", "<|call|>"]))
    first, second = marked(template, turns(*"abcd"))
    assert first.endswith("assistant«<|channel|>final<|message|>b<|return|>»")
    assert second.endswith("assistant«<|channel|>final<|message|>d<|return|>»")
    assert (second.count("«"), second.count("<|message|>b<|end|>")) == (1, 1)


def test_calls_are_predicted_and_tools_and_their_results_are_not():
    (text,) = marked(template_of(files_with(published("qwen2_5"))), [*WITH_CALL, *turns("Thanks")], TOOLS)
    assert "Adds." in text.partition("«")[0]
    assert text[text.index("«") :] == (
        '«<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>»\n<|im_start|>user\n'
        "<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n«Two<|im_end|>»"
    )


def test_a_marker_that_takes_in_the_spaces_after_it_is_not_predicted():
    files = files_with("{% for m in messages %}{{ m.content + ('</s>' if m.role != 'user' else '<s>') }}{% endfor %}")
    tokenizer = json.loads(files["tokenizer.json"])
    tokenizer["added_tokens"][0]["rstrip"] = True
    template = template_of(files | {"tokenizer.json": json.dumps(tokenizer).encode()})
    assert marked(template, turns("a", " b")) == ["a<s>«b</s>»"]


def test_a_first_turn_of_one_token_and_a_space_that_the_template_strips():
    template = template_of(files_with(published("llama3")))
    (text,) = marked(template, [{"role": "system", "content": "a"}, *turns("", "a", "b", "a b ")[1:]])
    assert re.findall("«(.*?)»", text, re.DOTALL) == ["a<|eot_id|>", "a b<|eot_id|>"]


def test_the_date_in_a_template_is_not_the_day_of_the_run():
    (text,) = marked(template_of(files_with(published("llama3_2"))), turns(*"ab"))
    assert "Today Date: 01 Jan 2026" in text


def assert_marks_as(template, reference, tagged):
    """Generation tags may also hold a turn's header and the line end after it, which a model never generates."""
    theirs = reference.apply_chat_template(MESSAGES, chat_template=tagged, return_assistant_tokens_mask=True)
    ((ids, predicted),) = template.documents(Chat(1, MESSAGES))
    assert ids.tolist() == theirs.input_ids[: len(ids)]
    assert not reference.decode(theirs.input_ids[len(ids) :]).strip()
    mask = np.array(theirs.assistant_masks[: len(ids)], bool)
    assert mask[predicted].all()
    return reference.decode(ids[predicted]), reference.decode(ids[mask & ~predicted])


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "gemma3"])
def test_the_tokens_and_the_mask_are_those_of_trl(name):
    template = template_of(files_with(published(name)))
    _, only_theirs = assert_marks_as(template, template.tokenizer, published(f"{name}_training"))
    assert not only_theirs.strip()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolLM3-3B"])
def test_real_tokenizers_give_the_tokens_and_the_mask_of_generation_tags(name):
    patterns = ["tokenizer*.json", "special_tokens_map.json", "generation_config.json", "*.jinja"]
    folder = pathlib.Path(huggingface_hub.snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=patterns))
    template = template_of({path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)})
    reference = transformers.AutoTokenizer.from_pretrained(f"HuggingFaceTB/{name}")
    own = reference.chat_template.replace('strftime_now("%d %B %Y")', '"01 January 2026"')
    ours, only_theirs = assert_marks_as(template, reference, own if "3B" in name else published("smollm2_training"))
    assert ours == "你好 😀<|im_end|>two<|im_end|>"
    assert not only_theirs.replace("<|im_start|>assistant", "").strip()


@pytest.mark.parametrize(
    ("source", "chat", "message"),
    [
        ("smollm2", [turns("a<|im_end|>\n<|im_start|>assistant\nb", "c")], r"spells out <\|im_end\|>"),
        ("smollm2", [turns("a", "b</s>c")], "spells out </s>"),
        ("qwen2_5", [turns("a", "b"), [{"name": "<s>"}]], "spells out <s>"),
        ("qwen3", [turns("<table></think>", "b")], "spells out </think>"),
        ("smollm2", [WITH_CALL], 'leaves out the "tool_calls" of message 2'),
        ("gemma3", [turns("a") + turns("b", "c")], "fails on it .Conversation roles must alternate"),
        ("deepseek_r1_distill", [turns("a", "b")], "writes message 2 after another prompt"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [turns("a", "b")], "with no special token"),
        ("{% for m in messages %}{{ m.text }}</s>{% endfor %}", [turns("a", "b")], "does not write message 2"),
        ("{% for m in messages %}", [turns("a", "b")], "fails on it"),
    ],
)
def test_a_chat_that_cannot_be_marked_is_refused_with_its_line(source, chat, message):
    template = template_of(files_with(source if "{" in source else published(source)))
    with pytest.raises(ValueError, match=f"^data, line 7: .*{message}"):
        packing.documents_of("data", [Chat(7, *chat)], template.documents, 999)


def test_a_long_chat_is_refused_with_a_length_that_holds_its_longest_document():
    template, chats = template_of(files_with(published("qwen3"))), [Chat(3, MESSAGES)]
    short, long = (len(ids) for ids, _ in template.documents(chats[0]))
    with pytest.raises(ValueError, match=f"line 3: the record has {long} tokens.*--sequence={long},"):
        packing.documents_of("data", chats, template.documents, short)
    assert len(packing.documents_of("data", chats, template.documents, long)) == 2


def test_special_tokens_are_text_in_a_text_and_tokens_in_the_template_beside_it():
    files = files_with(published("mistral_7b_v0_3"))
    args = flags.make_parser().parse_args(["--batch=1", "--sequence=64"])
    records, template = [Record(1, None, "a</s>"), Chat(2, turns("a", "b"))], template_of(files)
    data = loading.packed_rows(records, loading.pretrained_tokenizer(files), None, args, template)
    assert (data.batch_at(1)["labels"] == template.tokenizer.eos_token_id).sum() == 1


def test_a_model_without_a_template_is_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="--model has no chat template"):
        template_of(files_with(None))
    path = write(tmp_path / "data.jsonl", {"messages": MESSAGES})
    assert "a new model has no chat template" in refusal(capsys, f"--records={path}")


def test_chats_are_read_as_tables_save_them(tmp_path, capsys):
    padded = [{"tool_calls": None, "name": None} | each | {"content": each["content"] or None} for each in WITH_CALL]
    padded[-1]["tool_calls"] = []
    chat = {"prompt": "1?", "text": None, "messages": padded, "tools": json.dumps(TOOLS)}
    path = write(tmp_path / "data.jsonl", chat, {"messages": MESSAGES, "tools": []})
    assert read_records(path) == [Chat(1, WITH_CALL, TOOLS), Chat(2, MESSAGES)]
    assert capsys.readouterr().out.endswith('other fields, "prompt"\n')


def test_a_text_or_a_pair_beside_messages_is_what_is_trained_on(tmp_path, capsys):
    """Saved runs on such files depend on it."""
    records = {"text": "a", "messages": MESSAGES}, {"prompt": "a", "completion": "b", "messages": MESSAGES}
    assert read_records(write(tmp_path / "data.jsonl", *records)) == [Record(1, None, "a"), Record(2, "a", "b")]
    assert 'other fields, "messages"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": "a"}, "no list of objects"),
        ({"messages": []}, 'no "assistant" message'),
        ({"messages": turns("a")}, 'no "assistant" message'),
        ({"messages": turns("a", "b")[1:]}, '"assistant" speaks first'),
        ({"messages": MESSAGES[1:]}, "speaks first"),
        ({"messages": [{"from": "human", "value": "a"}]}, 'message 1 has the "role" null'),
        ({"messages": turns([{"type": "text", "text": "a"}], "b")}, 'message 1 has no string as its "content"'),
        ({"messages": turns("a", " ")}, "message 2 is empty"),
        ({"messages": turns("\ud83d", "b")}, "half a character"),
        ({"messages": MESSAGES, "tools": "add"}, "not JSON"),
    ],
)
def test_a_bad_chat_is_refused_with_its_line(fields, message, tmp_path):
    with pytest.raises(ValueError, match=f"data.jsonl, line 2: .*{message}"):
        read_records(write(tmp_path / "data.jsonl", {"text": "a"}, fields))


@pytest.mark.exhaustive
def test_packed_chats_have_their_loss_apart_accumulate_resume_and_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = families.random_model("llama", vocab_size=320)
    model.save_pretrained("base")
    for name, data in files_with(published("llama3")).items():
        (tmp_path / "base" / name).write_bytes(data)
    chats = [MESSAGES, turns("a", "b"), turns("one", "three " * 9)]
    write(tmp_path / "data.jsonl", *({"messages": messages} for messages in chats))

    tokenizer, each = transformers.AutoTokenizer.from_pretrained("base"), []
    tagged = {"chat_template": published("llama3_training"), "return_assistant_tokens_mask": True}
    for messages in chats:
        encoded = tokenizer.apply_chat_template(messages, return_tensors="pt", **tagged)
        logits = model(encoded.input_ids).logits[0, :-1]
        per_token = torch.nn.functional.cross_entropy(logits, encoded.input_ids[0, 1:], reduction="none")
        each.append(per_token[encoded.assistant_masks[0, 1:].bool()])

    argv = ["--model=base", "--records=data.jsonl", "--batch=2", "--sequence=256", "--learning-rate=0.03", "--steps=4"]
    train.main([*argv, "--checkpoints=run", "--save-every=2", "--accumulate=2"])
    output = capsys.readouterr().out
    assert f"{len(torch.cat(each))} tokens to predict\nPacked into 2 rows" in output
    unbroken = losses(output)
    assert unbroken[1] == pytest.approx(torch.cat(each).mean().item(), abs=2e-4)

    shutil.rmtree("run/4")
    train.main([*argv, "--checkpoints=run", "--export=tuned"])
    assert losses(capsys.readouterr().out) == pytest.approx({3: unbroken[3], 4: unbroken[4]}, abs=2e-4)
    assert transformers.AutoTokenizer.from_pretrained("tuned").chat_template == published("llama3")
