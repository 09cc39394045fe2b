"""What the routes take. Other keys are ignored, since clients send more than is needed."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1, fail_fast=True)]
Pair = Annotated[list[Text], Field(min_length=1, max_length=2, fail_fast=True)]  # or one text
Count = Annotated[int, Field(ge=1, le=100)]
Dimensions = Annotated[int, Field(ge=1)] | None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] = "right"


class Embeddings(Body):
    input: Text | Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Dimensions = None


class Embed(Body):
    inputs: Text | Texts
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Dimensions = None


class Parameters(BaseModel):
    """As huggingface_hub sends them."""

    top_k: Annotated[int, Field(ge=1)] | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Predict(Body):
    inputs: Text | Pair | Annotated[list[Pair], Field(min_length=1, fail_fast=True)]
    raw_scores: bool = False
    parameters: Parameters | None = None


class Rerank(Body):
    query: Text
    texts: Texts
    return_text: bool = False
    raw_scores: bool = False


class Tag(Body):
    inputs: Text | Texts


class FillMask(Tag):
    top_k: Count = 5


class Answer(Body):
    questions: Text | Texts
    contexts: Text | Texts
    max_answer_length: Annotated[int, Field(ge=1, le=512)] = 30
    null_score_diff_threshold: float | None = None


class Search(Body):
    queries: Text | Texts
    top_k: Count = 10


class Error(BaseModel):
    error: str
    error_type: str
