"""One file for each published model, with the function that builds any model of its architecture."""

from formalera.specs.models import gemma_3_1b, llama_3_1_8b, qwen3_8_27b, qwen3_30b_a3b
from formalera.specs.models.gemma_3_1b import gemma3
from formalera.specs.models.llama_3_1_8b import llama
from formalera.specs.models.qwen3_8_27b import qwen3_5
from formalera.specs.models.qwen3_30b_a3b import qwen3_moe

MODELS = (qwen3_8_27b.MODEL, llama_3_1_8b.MODEL, gemma_3_1b.MODEL, qwen3_30b_a3b.MODEL)

__all__ = ["gemma3", "llama", "qwen3_5", "qwen3_moe"]
