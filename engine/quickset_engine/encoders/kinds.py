"""Tells embedders and rerankers from language models, and from look-alikes that are neither."""

import re

from ..checkpoints import Checkpoint
from ..errors import LoadError
from .recipe import Kind, MissingFile, Recipe, modules_in, read_json

ROBERTAS = "xlm-roberta", "roberta", "camembert"
BERTS = "bert", *ROBERTAS
FAMILIES = "Embedders and rerankers must be of the families BERT, XLM-RoBERTa or Qwen3"
OTHER_TASKS = {  # by a pattern in the name of the model's class
    "ColBERT": "a ColBERT model, which gives a vector for each token",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering|ForMultipleChoice": "a model that picks answers from a text",
    "RewardModel": "a reward model",
}


class Incomplete(LoadError):
    """An embedder lacks some of the files that sentence-transformers saves."""


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """Return an encoder's kind, or None for what may be a language model. Refuse all else."""
    with checkpoint.reading("modules"):
        if kind := _kind(checkpoint):
            try:
                Recipe(checkpoint.folder, kind, checkpoint.config["model_type"] not in BERTS)
            except MissingFile as error:
                raise Incomplete(
                    f"{checkpoint.name} cannot embed: {error}. Use the original model, or copy"
                    " modules.json and the folders that it names from there"
                ) from error
    return kind


def _kind(checkpoint: Checkpoint) -> Kind | None:
    name, folder, config = checkpoint.name, checkpoint.folder, checkpoint.config
    family, classes = config.get("model_type"), str(config.get("architectures"))
    modules = dict(modules_in(folder))
    saved_as = read_json(folder / "config_sentence_transformers.json").get("model_type")
    is_per_token = "Dense" in modules and "Pooling" not in modules and saved_as != "CrossEncoder"
    if is_per_token or saved_as == "ColBERT":
        classes = "ColBERT"
    for pattern, what in OTHER_TASKS.items():
        if re.search(pattern, classes) and (pattern == "ColBERT" or "Pooling" not in modules):
            raise LoadError(f"{name} is {what}. Use a language model, an embedder or a reranker")

    is_classifier = "ForSequenceClassification" in classes and "Pooling" not in modules
    if is_classifier and (labels := len(config.get("id2label") or ())) > 2:
        raise LoadError(f"{name} is a classifier with {labels} labels, and a reranker has 1 or 2")
    if family in BERTS:
        return "rerank" if is_classifier else "embedding"

    # A converted Qwen3 encoder has the very files of a chat model. Only its name tells.
    title = (folder.parent.parent if folder.parent.name == "snapshots" else folder).name.lower()
    title = title if family == "qwen3" else ""
    kind: Kind | None = None
    if is_classifier or "LogitScore" in modules or "qwen3-reranker" in title:
        kind = "rerank"
    elif "Pooling" in modules or "qwen3-embedding" in title:
        kind = "embedding"
    elif f"'{family}model'".replace("_", "") in classes.lower().replace("_", ""):
        raise LoadError(f"{name} is a {family} model without a head, so it writes no text")
    if kind and family != "qwen3":
        what = "an embedder" if kind == "embedding" else "a classifier or reranker"
        raise LoadError(f"{name} is {what} of the family {family}. {FAMILIES}")
    if kind and (config.get("use_bidirectional_attention") or config.get("is_causal") is False):
        raise LoadError(f"{name} attends both ways, which is not supported for {family}")
    return kind
