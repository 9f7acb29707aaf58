"""Write a trained model as a safetensors or ONNX file, and verify it. No torch."""
