"""Finds what Metal refuses and g++ accepts, in the source that MLX generates for a kernel."""

import re

SPACE = r"(?:device|constant|threadgroup|thread)"
SCALAR = r"(?:u?(?:int|short|char|long)|u?int\d+_t|size_t|bool|half|float|b?float16_t)"
TYPE = rf"(?:(?:metal::)?(?:{SCALAR}\d?|vec<[^<>]*>|simdgroup_\w+8x8)|T)"
RESERVED = rf"(?:half|kernel|vertex|fragment|{SPACE})"
MAX_BUFFERS = 31

RULES = {
    "a type that Metal lacks": r"\b(?:double|long\s+long)\b",
    "the C or C++ library": r"\bstd::|#\s*include\s*<(?!metal_)|\b(?:printf|memcpy|malloc|expf)\b",
    "a C++ feature that Metal lacks": r"\b(?:new|delete|throw|try|goto|virtual|typeid)\b",
    "C++ newer than Metal's": r"\b(?:concept|requires|consteval|constinit|co_\w+)\b|<=>",
    "a lambda": r"[=(,]\s*\[[&=\w\s,]*\]\s*[({]",
    "a static variable": r"\bstatic\b(?![^;=]*\bconstant\b)[^;(=]*[;=]",
    "a reserved name": rf"\b(?:{TYPE}|auto)[\s*&]+{RESERVED}\s*[=;,)[]",
    "an initialised threadgroup variable": r"\bthreadgroup\s+[\w\s]+(?:\[[^;\]]*\])*\s*[={]",
}
POINTER = rf"(?<=[;{{}}(,<])\s*((?:(?:const|{SPACE})\s+)*){TYPE}\s*[*&]\s*(?:\w+\s*[=;,)\[]|[>)])"


def lint(source):
    """Each finding, with the text that it was found at."""
    findings = [] if source.isascii() else ["text that is not ASCII"]
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", source)
    for problem, pattern in RULES.items():
        findings += [f"{problem}: {found[0]}" for found in re.finditer(pattern, code)]
    for found in re.finditer(POINTER, code):
        if not re.search(SPACE, found[1]):
            findings.append(f"a pointer or reference with no address space: {found[0]}")
    if code.count("[[buffer(") > MAX_BUFFERS:
        findings.append(f"over {MAX_BUFFERS} buffers")
    for head, body in _definitions(re.sub(r"(?m)^\s*#.*", "", code)):
        findings += _lint_definition(head, body)
    return findings


def _lint_definition(head, body):
    if not body:
        if re.match(rf"(?:const\w*\s+|threadgroup\s+)*{TYPE}\s+\w+\s*[=;[]", head):
            yield f"a global that is not constant: {head}"
    elif "[[kernel]]" not in head and (name := re.search(r"(\w+)\s*\(", head)):
        if re.search(rf"(?<![\w:.]){name[1]}\s*[(<]", body):
            yield f"recursion: {name[1]}"
        if re.search(r"\bthreadgroup\s+\w+\s+\w+\s*[;[]", body):
            yield f"a threadgroup variable outside the kernel: {name[1]}"


def _definitions(code):
    """Each statement at file scope, as the text before its braces and the text within them."""
    depth = start = opening = 0
    for found in re.finditer(r"[{};]", code):
        if found[0] == "{" and depth == 0:
            opening = found.start()
        depth += {"{": 1, "}": -1, ";": 0}[found[0]]
        if depth == 0:
            split = opening if found[0] == "}" else found.end()
            yield code[start:split].strip(), code[split : found.end()]
            start = found.end()
