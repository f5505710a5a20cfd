"""Tells embedders and rerankers from language models, and from look-alikes that are neither."""

import re
from collections.abc import Collection

from ..checkpoints import Checkpoint, GgufCheckpoint
from ..errors import LoadError
from .recipe import (
    QWEN3_EMBEDDER,
    QWEN3_RERANKER,
    Kind,
    MissingFile,
    Recipe,
    modules_in,
    read_json,
    title_of,
)

ROBERTAS = "xlm-roberta", "roberta", "camembert"
BERTS = "bert", *ROBERTAS
FAMILIES = "Embedders and rerankers must be of the families BERT, XLM-RoBERTa or Qwen3"
CLASSIFIER = "ForSequenceClassification"
RELEVANCE = re.compile(r"label|relevan|^(yes|true|1)$", re.IGNORECASE)  # in a reranker's labels
HEADS = {  # by a pattern in the name of the model's class
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering|ForMultipleChoice": "a model that picks answers from a text",
    "RewardModel": "a reward model",
}


class Incomplete(LoadError):
    """An embedder lacks some of the files that sentence-transformers saves."""


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """Return an encoder's kind, or None for what may be a language model. Refuse all else."""
    if isinstance(checkpoint, GgufCheckpoint):  # it has refused to open as anything else
        return None
    with checkpoint.reading("modules"):
        if kind := _kind(checkpoint):
            try:
                Recipe(checkpoint.path, kind, checkpoint.config["model_type"] not in BERTS)
            except MissingFile as error:
                raise Incomplete(
                    f"{checkpoint.name} cannot embed: {error}. Use the original model, or copy"
                    " modules.json and the folders that it names from there"
                ) from error
    return kind


def _kind(checkpoint: Checkpoint) -> Kind | None:
    name, config = checkpoint.name, checkpoint.config
    family, classes = config.get("model_type"), str(config.get("architectures"))
    modules = dict(modules_in(checkpoint.path))
    if task := _other_task(checkpoint, modules):
        raise LoadError(f"{name} is {task}. Use a language model, an embedder or a reranker")
    is_classifier = CLASSIFIER in classes and "Pooling" not in modules
    if family in BERTS:
        return "rerank" if is_classifier else "embedding"

    # A converted Qwen3 encoder has the very files of a chat model. Only its name tells.
    title = title_of(checkpoint.path) if family == "qwen3" else ""
    kind: Kind
    if is_classifier or "LogitScore" in modules or QWEN3_RERANKER in title:
        kind = "rerank"
    elif "Pooling" in modules or QWEN3_EMBEDDER in title:
        kind = "embedding"
    elif f"'{family}model'".replace("_", "") in classes.lower().replace("_", ""):
        raise LoadError(f"{name} is a {family} model without a head, so it writes no text")
    else:
        return None
    if family != "qwen3":
        what = "an embedder" if kind == "embedding" else "a classifier or reranker"
        raise LoadError(f"{name} is {what} of the family {family}. {FAMILIES}")
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        raise LoadError(f"{name} attends both ways, which is not supported for {family}")
    return kind


def _other_task(checkpoint: Checkpoint, modules: Collection[str]) -> str | None:
    """Say what a model is, if it was trained for a task that no route serves."""
    folder, classes = checkpoint.path, str(checkpoint.config.get("architectures"))
    saved_as = read_json(folder / "config_sentence_transformers.json").get("model_type")
    if "ColBERT" in f"{classes} {saved_as}" or ("Dense" in modules and "Pooling" not in modules):
        return "a ColBERT model, which gives a vector for each token"
    if "Pooling" in modules:  # it was tuned from the class that its config names
        return None
    if CLASSIFIER not in classes:
        return next((task for head, task in HEADS.items() if re.search(head, classes)), None)
    labels = [*map(str, (checkpoint.config.get("id2label") or {}).values())]
    if len(labels) > 2 or (len(labels) == 2 and not any(map(RELEVANCE.search, labels))):
        return f"a classifier with {len(labels)} labels, such as {labels[0]!r:.40}"
    return "a reward model" if "reward" in title_of(folder) else None
