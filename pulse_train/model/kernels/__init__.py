"""The arithmetic of the layers, with backward passes that save time or memory."""
