"""Names that have moved."""

from bertlib.models.checkpoints import EVAL_LOG_NAME, TRAIN_LOG_NAME  # noqa: F401
from bertlib.models.stored_model import CONFIG_NAME, RELEASE_PREFIX, own_files, save  # noqa: F401
from bertlib.models.stored_model import write_description as describe  # noqa: F401
from bertlib.tokenizer.stored import VOCAB as VOCAB_NAME  # noqa: F401
