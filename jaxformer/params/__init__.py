"""Parameter trees: their names and files, roles, LoRA adapters and freezing."""
