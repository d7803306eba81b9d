"""What a record means, told by its columns: a text, a conversation, or a prompt with its completion."""

import re
from typing import Any, NamedTuple

from dropless.data.chat.messages import Conversation, from_json, is_learned, read_conversation, truth
from dropless.data.read.columns import Columns, column_key
from dropless.messages import DroplessError

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
DEFAULT_COLUMNS = (*CONVERSATION_COLUMNS, "prompt", "instruction", "text")
# Each kind of exchange by the column that asks: the one that answers, and any others of its own.
EXCHANGES = {"prompt": ("completion", "label", "chosen"), "instruction": ("output", "input", "context", "history")}
_LOSS_COLUMNS = ("loss_mask", "loss_masks", "step_loss_mask", "loss_weight", "loss_scale")
_WEIGHT_COLUMNS = ("weight", "sample_weight", *_LOSS_COLUMNS)
_TRAIN_COLUMNS = ("train", "trainable")  # These may hold anything, so only a false one has a meaning.
_FOR_THE_TEMPLATE = ("system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs")
BESIDE_A_CONVERSATION = (*_FOR_THE_TEMPLATE, *_WEIGHT_COLUMNS, *_TRAIN_COLUMNS)
PAIRS = "chosen|rejected"  # In place of training.text_column: each record is a preference pair.
_PAIR_COLUMNS = ("chosen", "rejected")
_ASKING_COLUMNS = ("instruction", "question", "query", "problem", "input", "context")  # of a pair with no prompt
_REPLY_COLUMNS = ("completion", "response", "output")  # after messages that end with a question
_GIVEN_COLUMNS = ("input", "context")  # what an instruction is about
_A_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_A_SPEAKER = re.compile(r"""(?i)["'](role|from)["']\s*:""")
_A_SAYING = re.compile(r"""(?i)["'](content|value|tool_calls|function_call)["']\s*:""")
_EMPTY: tuple[Any, ...] = (None, "", [])
_A_PAIR = (
    "this is a preference pair. To train on pairs, add --training.objective dpo; to use 'chosen' alone, name the "
    "columns 'prompt' and 'completion'."
)

Record = dict[str, Any]


class Completion(NamedTuple):
    """Two texts that are joined as they are, with no template."""

    prompt: str
    completion: str


class Pair(NamedTuple):
    """Two replies to one prompt."""

    chosen: Completion | Conversation
    rejected: Completion | Conversation


Meaning = str | Completion | Conversation | Pair


class SwitchedOffError(DroplessError):
    """The record is marked as not to be learned. The message is the column that says so."""


def columns_to_read(text_column: str | None) -> tuple[Columns, Columns]:
    """The columns of which a record needs one, best first, and those that bear on their meaning."""
    if text_column == PAIRS:
        return _PAIR_COLUMNS, ("prompt", "history", *_ASKING_COLUMNS, *CONVERSATION_COLUMNS, *BESIDE_A_CONVERSATION)
    wanted = tuple(name.strip() for name in text_column.split(",")) if text_column else DEFAULT_COLUMNS
    beside = [*BESIDE_A_CONVERSATION, *(() if text_column else _REPLY_COLUMNS)]
    if _ask_and_answer(wanted):
        beside += _GIVEN_COLUMNS
    for asks, (answers, *others) in EXCHANGES.items():
        if not text_column or {asks, answers} <= set(map(column_key, wanted)):
            own = (asks, answers, *others)
            wanted = tuple(dict.fromkeys(asks if column_key(name) in own else name for name in wanted))
            beside += own[1:]
    return wanted, tuple(beside)


def meaning(record: Record, wanted: Columns, templated: bool) -> Meaning | None:
    """None if the record is empty. `templated`: there is a chat template."""
    if record.get("system_prompt") and not record.get("system"):
        record = record | {"system": record["system_prompt"]}
    found = _pair(record, templated) if wanted is _PAIR_COLUMNS else _by_columns(record, wanted, templated)
    for column, cell in record.items() if found else ():
        # Beside a text, a column like `weight` or `train` is as likely to be about something else.
        if cell in _EMPTY or (isinstance(found, str) and column not in _LOSS_COLUMNS):
            continue
        is_bad = column == "label" and str(cell).lower() == "false"  # as KTO marks a completion
        if is_bad or (column in _TRAIN_COLUMNS and truth(cell) is False):
            raise SwitchedOffError(column)
        if column in _WEIGHT_COLUMNS:
            _weigh(found, column, from_json(cell, repr(column)) if str(cell).startswith("[") else cell)
    return found


def _weigh(found: Meaning | None, column: str, weight: Any) -> None:
    """A list has a weight for each reply or each message. For a text, all ones ask for what it gets anyway."""
    if isinstance(weight, list) and isinstance(found, Conversation):
        replies = [number for number, message in enumerate(found.messages) if message["role"] == "assistant"]
        # The column `system` may have put one more message first.
        every = range(found.messages[0]["role"] == "system" and len(weight) < len(found.messages), len(found.messages))
        numbers = replies if len(weight) == len(replies) else every
        wanted = {number for number, each in zip(numbers, weight, strict=False) if is_learned(each, column)}
        if len(weight) != len(numbers) or not wanted.issubset(replies):
            raise DroplessError(
                f"{column!r} must have a 0 or 1 for each reply, or for each message with 1 only for replies, not "
                f"{weight!r:.40}. To train on every reply, remove the column."
            )
        found.learned[:] = [learned and number in wanted for number, learned in enumerate(found.learned)]
    elif isinstance(weight, list) and isinstance(found, str) and weight.count(1) == len(weight):
        return
    elif not is_learned(weight, column):
        raise SwitchedOffError(column)


def _by_columns(record: Record, wanted: Columns, templated: bool) -> Meaning | None:
    if _ask_and_answer(wanted) and record.keys() >= set(wanted):
        return _answered(record, *wanted, templated=templated)
    unanswered = None
    for column in wanted:
        if column not in record:
            continue
        value = record[column]
        if column in EXCHANGES and EXCHANGES[column][0] in record:
            if record[EXCHANGES[column][0]] not in _EMPTY:
                return _exchange(record, column, templated)
        elif column in EXCHANGES and wanted == DEFAULT_COLUMNS:
            if answers := next((name for name in _REPLY_COLUMNS if record.get(name) not in _EMPTY), None):
                return _answered(record, column, answers, templated=templated)
            unanswered = None if record.keys() & _REPLY_COLUMNS else column
        elif value not in _EMPTY:
            if column_key(column) == "messages":
                value = from_json(value, repr(column))
            elif column_key(column) in CONVERSATION_COLUMNS:
                value = from_json(value, repr(column)) if _opens_objects(value) else value
                if not isinstance(value, list) and wanted == DEFAULT_COLUMNS and "text" in record:
                    continue
            return (
                _conversation(value + _reply_apart(value, record), record)
                if isinstance(value, list)
                else as_text(value, column)
            )
    if unanswered and "text" not in record:
        if "chosen" in record:
            raise DroplessError(_A_PAIR)
        raise DroplessError(
            f"there is a column {unanswered!r} but no {EXCHANGES[unanswered][0]!r}. Add that, or set "
            "training.text_column to the one that holds the text."
        )
    return None


def _ask_and_answer(columns: Columns) -> bool:
    """To try such a pair of columns in turn would train on the questions alone."""
    asks, *rest = map(column_key, columns)
    return asks in ("prompt", *_ASKING_COLUMNS) and len(rest) == 1 and rest[0] in (*_REPLY_COLUMNS, "answer")


def _answered(record: Record, asks: str, answers: str, *, templated: bool) -> Completion | Conversation | None:
    """Columns of other names are read as Alpaca's: unlike a completion, an answer does not go on from its question."""
    question, answer = _messages_or_text(_cell(record, asks)), _reply_in(record, answers)
    if answer in _EMPTY:
        return None
    if isinstance(question, list) or isinstance(answer, list):
        return _exchange(record | {"prompt": question, "completion": answer}, "prompt", templated)
    rest = {name: cell for name, cell in record.items() if column_key(name) != column_key(asks)}
    return _instruction(rest | {"instruction": question, "output": answer}, templated)


def _reply_apart(messages: list[Any], record: Record) -> list[Any]:
    """The last reply, if it has a column to itself."""
    column = next((column for column in (*_REPLY_COLUMNS, "chosen") if record.get(column) not in _EMPTY), None)
    if column is None or not _awaits_a_reply(messages):
        return []
    if column == "chosen":
        raise DroplessError(_A_PAIR)
    reply = _reply_in(record, column)
    return reply if isinstance(reply, list) else [_said("assistant", reply)]


def _exchange(record: Record, asks: str, templated: bool) -> Completion | Conversation:
    if asks == "instruction":
        return _instruction(record, templated)
    prompt, completion = (_messages_or_text(_cell(record, column)) for column in ("prompt", "completion"))
    framed = any(record.get(column) not in _EMPTY for column in ("system", "tools", "functions"))
    if not (isinstance(prompt, list) or isinstance(completion, list) or framed):
        return Completion(as_text(prompt, "prompt"), as_text(completion, "completion"))
    prompt = prompt if isinstance(prompt, list) else [_said("user", prompt)]
    completion = completion if isinstance(completion, list) else [_said("assistant", completion)]
    return _conversation(prompt + completion, record, context=len(prompt))


def _pair(record: Record, templated: bool) -> Pair | None:
    """The replies may each repeat the prompt, and then need no column for it."""
    if missing := [column for column in _PAIR_COLUMNS if column not in record]:
        raise DroplessError(f"there is no column {missing[0]!r}; DPO needs 'prompt', 'chosen' and 'rejected'.")
    prompt, replies = (
        _messages_or_text(_cell(record, "prompt")),
        [_reply_in(record, column) for column in _PAIR_COLUMNS],
    )
    if any(reply in _EMPTY for reply in replies):
        return None
    head = replies[0][: _shared_length(*replies)] if all(isinstance(reply, list) for reply in replies) else []
    are_texts = all(isinstance(reply, str) for reply in replies)
    if not prompt and not _is_asked(head):
        prompt = _prompt_elsewhere(record)
        if prompt and are_texts and isinstance(prompt, str):
            asked = record | {"instruction": prompt, "input": None, "context": None}
            return Pair(*(_instruction(asked | {"output": each}, templated) for each in replies))
    if head:
        repeated = head[: len(prompt)] == prompt if isinstance(prompt, list) else not prompt or _is_asked(head)
        if repeated:
            prompt, replies = head, [reply[len(head) :] for reply in replies]
    elif not prompt and are_texts:
        prompt = replies[0][: _shared_length(*replies)].rpartition(" ")[0]
        replies = [reply.removeprefix(prompt) for reply in replies]
    if not prompt:
        raise DroplessError("there is no 'prompt', and 'chosen' and 'rejected' do not begin with the same one.")
    return Pair(*(_exchange(record | {"prompt": prompt, "completion": each}, "prompt", templated) for each in replies))


def _reply_in(record: Record, column: str) -> Any:
    """Beside a conversation, a reply may be one message, which a table holds as JSON."""
    cell = _cell(record, column)
    if isinstance(cell, str) and cell.startswith("{") and not record.keys().isdisjoint(CONVERSATION_COLUMNS):
        return messages if isinstance(messages := _messages_or_text(f"[{cell}]"), list) else cell
    return [cell] if isinstance(cell, dict) else _messages_or_text(cell)


def _prompt_elsewhere(record: Record) -> str | list[Any]:
    for column in CONVERSATION_COLUMNS:
        if isinstance(messages := _messages_or_text(record.get(column)), list) and _awaits_a_reply(messages):
            return messages
    return _text_in(record, *_ASKING_COLUMNS)


def _awaits_a_reply(messages: list[Any]) -> bool:
    return _is_asked(messages[-1:])


def _shared_length(first: Any, second: Any) -> int:
    """Of two sequences' common beginning, which is never all of either."""
    unlike = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unlike, min(len(first), len(second)) - 1)


def _is_asked(messages: list[Any]) -> bool:
    return bool(messages) and read_conversation(messages, {}).messages[0]["role"] != "assistant"


def _instruction(record: Record, templated: bool) -> Completion | Conversation:
    """Alpaca's columns, with LlamaFactory's history of earlier questions and answers."""
    system, instruction, output = (_text_in(record, column) for column in ("system", "instruction", "output"))
    given = _text_in(record, *_GIVEN_COLUMNS)
    history = from_json(record.get("history") or [], "'history'")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DroplessError(f"'history' must be a list of [question, answer] pairs, not {history!r:.40}.")
    if not (templated or history or record.get("tools")):
        sections = [system, f"### Instruction:\n{instruction}", given and f"### Input:\n{given}", "### Response:\n"]
        return Completion("\n\n".join(filter(None, sections)), output)
    pairs = [*history, ("\n\n".join(filter(None, (instruction, given))), output)]
    return _conversation([m for asked, said in pairs for m in (_said("user", asked), _said("assistant", said))], record)


def _conversation(messages: list[Any], record: Record, context: int = 0) -> Conversation:
    variables = from_json(record.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise DroplessError(f"'chat_template_kwargs' must be an object, not {variables!r:.40}.")
    for column, name in (("functions", "tools"), ("tools", "tools"), ("documents", "documents")):
        if entries := from_json(record.get(column) or None, repr(column)):
            entries = [from_json(item, repr(column)) for item in (entries if isinstance(entries, list) else [entries])]
            if not all(isinstance(entry, dict) for entry in entries):
                raise DroplessError(f"{column!r} must be a list of objects, not {entries!r:.40}.")
            variables = variables | {name: entries}
    conversation = read_conversation(messages, variables, context)
    if (system := record.get("system")) not in _EMPTY:
        first = read_conversation([_said("system", system)], {}).messages[0]
        if any(conversation.messages[0].get(key) != first[key] for key in first):
            return Conversation([first, *conversation.messages], [False, *conversation.learned], variables)
    return conversation


def _text_in(record: Record, *columns: str) -> str:
    return "\n\n".join(filter(None, dict.fromkeys(as_text(_cell(record, column), column) for column in columns)))


def _cell(record: Record, column: str) -> Any:
    """As a table would hold it: an answer may well be a number."""
    value = record.get(column)
    return "" if value is None else str(value) if isinstance(value, int | float) else value


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _messages_or_text(value: Any) -> Any:
    """A table's cell holds messages as JSON. A prompt may also quote some, and then ask about them."""
    is_list = _opens_objects(value) and value.rstrip().endswith("]")
    return from_json(value, "a cell") if is_list and _A_SPEAKER.search(value) and _A_SAYING.search(value) else value


def _opens_objects(value: Any) -> bool:
    return isinstance(value, str) and bool(_A_LIST_OF_OBJECTS.match(value))


def as_text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise DroplessError(f"{column!r} must be text or a list of messages, not {value!r:.40}.")
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
