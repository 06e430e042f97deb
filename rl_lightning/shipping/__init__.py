"""Policies for use elsewhere: as ONNX graphs, and as MLflow models."""
