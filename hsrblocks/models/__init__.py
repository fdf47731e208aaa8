"""Create, load, save and export models."""

from hsrblocks.models import timm_entries  # noqa: F401 (registers the zoo with timm)
from hsrblocks.models.checkpoint import load_model, save_model
from hsrblocks.models.factory import create_model, list_models
from hsrblocks.models.onnx_export import export_onnx

__all__ = ["create_model", "export_onnx", "list_models", "load_model", "save_model"]
