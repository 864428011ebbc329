"""What quantization costs, layer by layer and end to end."""
