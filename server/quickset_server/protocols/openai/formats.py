"""The format of a reply, with the description that a request may give beside its schema."""

from ...chat.conversation import Json
from .constraints import Format


class DescribedFormat(Format):
    description: str = ""

    def demand(self, param: str) -> Json:
        """The description joins the schema's own, which is where the prompt takes it from."""
        fields, described = super().demand(param), (self.json_schema or self).description
        if not (fields and described):
            return fields
        own = fields["schema"].get("description")
        text = f"{described}\n{own}" if isinstance(own, str) and own != described else described
        return fields | {"schema": fields["schema"] | {"description": text}}
