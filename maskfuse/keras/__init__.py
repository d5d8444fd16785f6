"""Keras in, fused ONNX out. TensorFlow is imported only when one of these functions is called."""

from maskfuse.keras.convert import convert_saved, export_saved, from_keras

__all__ = ["convert_saved", "export_saved", "from_keras"]
