"""Reading, viewing and editing ONNX graphs. Nothing here knows about recurrent layers."""
