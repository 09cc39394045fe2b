from bertlib.configs.family import TRANSFORM, Family, grouped  # noqa: F401
