"""Tools that a client runs, and names only by their type.

Their makers' models were trained on them. Any other model needs a description and a schema.
"""

from ..chat.conversation import Json

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TEXTS = {"type": "array", "items": TEXT}
PAIR = {"type": "array", "items": NUMBER, "minItems": 2, "maxItems": 2}


def _one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


def _tool(description: str, required: str, **properties: Json) -> tuple[str, Json]:
    return description, {"type": "object", "properties": properties, "required": required.split()}


def _editor(commands: str) -> tuple[str, Json]:
    return _tool(
        "View or edit a file. `view` shows a file, or its lines in `view_range`, or lists a folder."
        " `create` writes `file_text`. `str_replace` puts `new_str` in the place of `old_str`,"
        " which must occur once. `insert` adds text after `insert_line`.",
        "command path",
        command=_one_of(commands),
        path=TEXT,
        view_range=PAIR,
        file_text=TEXT,
        old_str=TEXT,
        new_str=TEXT,
        insert_line=NUMBER,
        insert_text=TEXT,
    )


def _computer(actions: str, **properties: Json) -> tuple[str, Json]:
    common = "screenshot cursor_position key type mouse_move left_click right_click middle_click"
    return _tool(
        "Use a computer's screen, mouse and keyboard. A coordinate is [x, y] in pixels. `type`"
        " writes `text`, and `key` presses the keys that `text` names, such as ctrl+s.",
        "action",
        action=_one_of(f"{common} double_click left_click_drag {actions}"),
        coordinate=PAIR,
        text=TEXT,
        **properties,
    )


# Anthropic's, by their type. A type whose date is not listed gets the entry without a date.
ANTHROPIC = {
    "bash": _tool(
        "Run a command in a bash shell that keeps its state, or restart that shell.",
        "",
        command=TEXT,
        restart={"type": "boolean"},
    ),
    "text_editor": _editor("view create str_replace insert"),
    **dict.fromkeys(
        ["text_editor_20241022", "text_editor_20250124"],
        _editor("view create str_replace insert undo_edit"),
    ),
    "memory": _tool(
        "Keep notes between conversations, in files under /memories. `create` writes `file_text`."
        " `str_replace` puts `new_str` in the place of `old_str`. `insert` adds `insert_text` after"
        " `insert_line`. `rename` takes `old_path` and `new_path`, and all others take `path`.",
        "command",
        command=_one_of("view create str_replace insert delete rename"),
        view_range=PAIR,
        insert_line=NUMBER,
        **dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], TEXT),
        **dict.fromkeys(["old_path", "new_path"], TEXT),
    ),
    "computer_20241022": _computer(""),
    "computer": _computer(
        "triple_click left_mouse_down left_mouse_up scroll hold_key wait",
        start_coordinate=PAIR,
        scroll_direction=_one_of("up down left right"),
        scroll_amount=NUMBER,
        duration={"type": "number"},
    ),
    "wait": _tool("Wait until a running tool call has its result.", "", timeout_seconds=NUMBER),
}

# Those of the Responses protocol, by their type.
OPENAI = {
    "shell": _tool(
        "Run shell commands, one after another.",
        "commands",
        commands=TEXTS,
        timeout_ms=NUMBER,
        max_output_length=NUMBER,
    ),
    "local_shell": _tool(
        "Run a program. `command` lists its name and its arguments.",
        "command",
        command=TEXTS,
        working_directory=TEXT,
        timeout_ms=NUMBER,
    ),
    "apply_patch": _tool(
        "Create, update or delete one file. For a new file, `diff` has each line after a +. For an"
        " update it has hunks that open with a line @@, whose lines begin with a space if they"
        " stay, - if they go and + if they are new. For a deletion it is empty.",
        "type path diff",
        type=_one_of("create_file update_file delete_file"),
        path=TEXT,
        diff=TEXT,
    ),
    "tool_search": _tool("Search for more tools.", "query", query=TEXT),
}
