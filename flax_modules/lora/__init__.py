"""LoRA adapters, of one layer and of a whole model."""
