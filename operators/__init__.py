"""What equals what. Internal to onnx-rewrite: nothing here is public."""
