"""All that knows Hugging Face's names and formats."""
