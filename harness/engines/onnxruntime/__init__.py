"""ONNX Runtime, and exports as Optimum and transformers.js lay them out."""
