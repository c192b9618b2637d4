"""Reads a JSON Lines file of `text` records, or of `prompt` and `completion` records."""

import json
import pathlib
from typing import Any, NamedTuple

from examples.text import LINE_END, decode

FIELDS = ("text", "prompt", "completion")
FAULTS_SHOWN = 5


class Record(NamedTuple):
    """A `text` record is a completion whose prompt is None."""

    line: int
    prompt: str | None
    completion: str

    @property
    def text(self) -> str:
        return (self.prompt or "") + self.completion


def read_records(path: pathlib.Path) -> list[Record]:
    records, faults, unused = [], {}, set[str]()
    for number, line in enumerate(LINE_END.split(decode(path)), 1):
        # Joining files leaves byte-order marks at the start of lines.
        if not (line := line.lstrip("\ufeff")).strip():
            continue
        try:
            fields = parse(line)
            records.append(Record(number, *prompt_and_completion(fields)))
            unused |= fields.keys() - FIELDS
        except ValueError as error:
            faults[number] = str(error)
    refuse(path, faults)
    if not records:
        raise ValueError(f"{path} is empty; pass a file with a record on each line.")
    if unused:
        print(f"Not trained on: the records' other fields, {some(unused)}")
    return records


def refuse(path: pathlib.Path, faults: dict[int, str]) -> None:
    """Raises if there are any `faults`, which go by line."""
    told = [f"{path}, line {line}: {fault}" for line, fault in list(faults.items())[:FAULTS_SHOWN]]
    if len(faults) > FAULTS_SHOWN:
        told.append(f"In all, {len(faults):,} lines are refused.")
    if told:
        raise ValueError("\n".join(told))


def parse(line: str) -> dict[str, Any]:
    try:
        # Objects come as tuples of pairs, since a dict would keep only the last of a repeated field.
        pairs = json.loads(line, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}: column {error.colno}); put one whole object on each line.") from None
    except RecursionError:
        raise ValueError("nested too deeply; put one flat object on each line.") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f"{line[:40]!r} is no object; put one object on each line, with no list around them.")
    for field in FIELDS:
        if sum(name == field for name, _ in pairs) > 1:
            raise ValueError(f'"{field}" is given more than once; keep one.')
    # A table of both kinds of record is saved with nulls in the columns that a row lacks.
    return {name: value for name, value in pairs if value is not None}


def prompt_and_completion(fields: dict[str, Any]) -> tuple[str | None, str]:
    names = [name for name in FIELDS if name in fields]
    if names not in (["text"], ["prompt", "completion"]):
        raise ValueError(f'the record has {some(set(fields))}; give it either "text", or "prompt" and "completion".')
    for name in names:
        if not isinstance(fields[name], str):
            raise ValueError(f'"{name}" is no string; put a number in quotes, and write a chat out as text.')
        try:
            fields[name].encode()
        except UnicodeEncodeError as error:
            raise ValueError(f'"{name}" holds half a character, {error.object[error.start]!r}; remove it.') from None
    if not fields[names[-1]]:
        raise ValueError(f'"{names[-1]}" is empty, which leaves nothing to learn; fill it in, or remove the record.')
    return fields.get("prompt"), fields[names[-1]]


def some(names: set[str]) -> str:
    shown = ", ".join(json.dumps(name) for name in sorted(names)[:8])
    return (shown or "no field with a value") + (f" and {len(names) - 8} more" if len(names) > 8 else "")
