"""Has transformers write a tiny ...ForMultipleChoice of each family, and records its outputs.

Run it where transformers and PyTorch are installed: python record_models.py
The archive here is from transformers 5.27.1.
"""

import pathlib
import runpy
import tarfile
import tempfile

import numpy as np
import torch
import transformers

HERE = pathlib.Path(__file__).parent
FAMILIES = runpy.run_path(str(HERE.parents[1] / "models" / "families" / "make_files.py"))
CONFIGS = FAMILIES["CONFIGS"] | {"bert": ("Bert", FAMILIES["USUAL"])}
LENGTHS = np.array([[20, 14, 17], [9, 12, 7]])  # of two questions with three choices
ANSWERS = [2, 0]


def record(folder, prefix, keys):
    model_class = getattr(transformers, f"{prefix}ForMultipleChoice")
    model = model_class(model_class.config_class(**keys)).eval()
    FAMILIES["randomize"](model)
    model.save_pretrained(folder)
    positions = np.arange(LENGTHS.max())
    mask = positions < LENGTHS[:, :, None]
    ids = np.random.RandomState(0).randint(5, keys["vocab_size"], mask.shape)
    inputs = {"input_ids": np.where(mask, ids, model.config.pad_token_id), "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = mask & (positions > 4)
    inputs["labels"] = np.array(ANSWERS)
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(values).long() for name, values in inputs.items()})
    kept = {name: values.astype(np.int32) for name, values in inputs.items()}
    np.savez(folder / "recorded.npz", logits=outputs.logits, loss=outputs.loss, **kept)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(HERE / "models.tar.xz", "w:xz") as archive,
    ):
        for family, (prefix, keys) in CONFIGS.items():
            record(pathlib.Path(scratch, family), prefix, keys)
            archive.add(pathlib.Path(scratch, family), family, filter=FAMILIES["anonymous"])
