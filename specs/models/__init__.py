"""One file for each model."""

from formalera.specs.models import qwen3_8_27b

MODELS = (qwen3_8_27b.MODEL,)
