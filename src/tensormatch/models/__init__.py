"""Recording a model's layers, and finding the first that diverges."""

from tensormatch.models.comparing import compare_models, compare_recordings
from tensormatch.models.recording import record

__all__ = ["compare_models", "compare_recordings", "record"]
