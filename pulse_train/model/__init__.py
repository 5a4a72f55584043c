"""The model, as a list of layers, and its weights in Hugging Face's terms."""
