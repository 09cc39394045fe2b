from bertlib.configs.families import BERT  # noqa: F401
