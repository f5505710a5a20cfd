"""The fields by which a request says who may reuse its text, and whether it may be kept."""

from ..chat.privacy import Privacy
from ..http.bodies import Schema


class Private(Schema):
    user: str = ""

    def privacy(self) -> Privacy:
        return Privacy(scope=self.user)
