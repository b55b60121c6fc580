# STUB
from sdpa_cases.models import LAYERS, VOCABULARY, Runnable, Setting

__all__ = ["LAYERS", "VOCABULARY", "Runnable", "Setting"]
