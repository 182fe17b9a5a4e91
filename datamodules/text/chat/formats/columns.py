"""Which columns of a row may hold each field of a chat."""

from collections.abc import Mapping
from typing import Any

from datamodules.common.names import column_key
from datamodules.errors import DataError

# For each field of a chat, the columns that may hold it, likeliest first.
FIELDS = {
    "messages": (
        *("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "contents"),
    ),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "user", "human"),
    "completion": (
        *("completion", "output", "response", "solution", "answer", "assistant", "chosen"),
        *("preferred_output", "choices", "candidates", "response_body", "model_output"),
    ),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "instructions"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions", "tool_config"),
    "documents": ("documents",),
    "label": ("label", "kto_tag"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
KNOWN_COLUMNS = (*(name for names in FIELDS.values() for name in names), "input_ids", "labels")
SHAPES = (
    'The shapes understood are OpenAI {"messages": [{"role", "content"}, ...]}, ShareGPT '
    '{"conversations": [{"from", "value"}, ...]}, Alpaca {"instruction", "input", "output"}, '
    '{"prompt", "completion"}, {"question", "answer"}, {"input_ids", "labels"}, and the logs of '
    "OpenAI, Anthropic, Gemini and Bedrock. Name other columns with columns={'prompt': 'yours', "
    "'completion': 'yours'} and other roles with roles={'yours': 'user'}, or pass convert= a "
    "function that gives each row one of these shapes."
)


def find_columns(names: tuple[str, ...], chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """For each field, the columns among `names` that may hold it. The user's choice is final."""
    free = {column_key(name): name for name in reversed(names)}
    found = {}
    for field, column in chosen.items():
        if column_key(column) in free:
            found[field] = [free.pop(column_key(column))]
    for field, usual_names in FIELDS.items():
        keys = [key for key in map(column_key, usual_names) if key in free]
        if keys and field not in found:
            found[field] = [free.pop(key) for key in keys]
    if "prompt" not in found:
        for field, key in (("input", "input"), ("system", "instructions")):
            stand_ins = [name for name in found.get(field, ()) if column_key(name) == key]
            if stand_ins and "messages" not in found and field not in chosen:
                found["prompt"] = stand_ins
                found[field].remove(stand_ins[0])
                break
    return {field: columns for field, columns in found.items() if columns}


def checked_columns(columns: Any) -> dict[str, str]:
    """Accepts any known name of a field, and the map written either way round."""
    if not isinstance(columns, Mapping) or not all(isinstance(c, str) for c in columns.values()):
        raise DataError(f"columns must be a dict of names, not {columns!r}. {SHAPES}")
    field_of = {name: field for field, names in FIELDS.items() for name in (field, *names)}
    if not all(name in field_of for name in columns):
        if not all(name in field_of for name in columns.values()):
            raise DataError(
                f"columns must map some of {', '.join(FIELDS)} to your columns, not {columns!r}."
            )
        columns = {field: column for column, field in columns.items()}
    checked = {field_of[name]: column for name, column in columns.items()}
    if len(checked) < len(columns):
        raise DataError(f"columns gives two columns for one field: {columns!r}. Keep one of them.")
    if "input" in checked and "completion" in checked and "prompt" not in checked:
        checked["prompt"] = checked.pop("input")
    return checked
