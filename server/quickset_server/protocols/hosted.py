"""Tools that run on OpenAI's or Anthropic's servers, and so cannot run here.

Agents add them unasked beside their own tools, so there they are left out. A request that depends
on one is refused, or the model would make up what the tool had found.
"""

import re
from typing import Any

from ..chat.conversation import Json
from ..http.errors import ApiError

HOSTED = re.compile(
    r"(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|advisor"
    r"|tool_search|mcp|programmatic_tool_calling|clock|video_read)(_\w+)?"
)


def is_hosted(tool: Any) -> bool:
    match tool:
        case {"type": "tool_search", "execution": "client"}:
            return False
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place != "local")
        case {"type": str(kind)}:
            return bool(HOSTED.fullmatch(kind))
    return False


def runnable(tools: Any) -> Any:
    return [tool for tool in tools if not is_hosted(tool)] if isinstance(tools, list) else tools


def without_hosted(fields: Json) -> Json:
    """Return a body's fields without its hosted tools."""
    tools, choice = fields.get("tools"), fields.get("tool_choice")
    if not (isinstance(tools, list) and (hosted := [*filter(is_hosted, tools)])):
        return fields
    choice = choice if isinstance(choice, dict) else {"type": choice}
    named = [t for t in hosted if "name" in t and t["name"] == choice.get("name")]
    forced = [choice] if is_hosted(choice) else named
    if forced or (len(hosted) == len(tools) and choice.get("type") != "none"):
        raise ApiError(
            400,
            f"there is no built-in {(forced or hosted)[0]['type']:.50} tool here, since it runs on"
            " its maker's servers; turn it off in the client",
            param="tool_choice" if forced else "tools",
            code="unsupported",
        )
    return fields | {"tools": runnable(tools)}
