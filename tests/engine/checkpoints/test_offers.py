"""Which of the checkpoints in a folder are offered."""

import json
import shutil

import seeing
from helpers import find_models
from quickset_engine import Options


def test_a_model_is_offered_if_a_load_could_be_planned(checkpoint, tmp_path):
    (tmp_path / "seeing").mkdir()
    seeing.write_model(tmp_path / "seeing", "idefics3")
    unserved = {
        "unknown": {"model_type": "unheard_of"},
        "scorer": {"architectures": ["LlamaForSequenceClassification"]},
    }
    for name, changes in unserved.items():
        config = shutil.copytree(checkpoint(), tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    (shutil.copytree(checkpoint(), tmp_path / "garbled") / "config.json").write_text("[]")
    _, model = find_models(checkpoint(), Options(), [], [tmp_path])
    assert (model.name, model.kind, model.sees) == ("seeing", "language", True)
