"""What knows nothing of models: files, the console, and the machine's description."""
