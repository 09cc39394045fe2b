"""The usual names of a classifier's texts."""

USUAL_TEXTS = (
    ["text_a", "text_b"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["text"],
    ["sentence"],
)
