"""The chat page: the static files in this folder, and the route that parses its Markdown."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from . import markdown

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in TYPES
}
# Nothing comes from elsewhere, and the browser refuses to parse any string as markup or script.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _send(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=HEADERS, media_type=TYPES[file.suffix])


router = APIRouter()
for path in FILES:
    router.add_api_route(path, _send, methods=["GET", "HEAD"])
router.add_api_route("/page/markdown", markdown.answer, methods=["POST"])
