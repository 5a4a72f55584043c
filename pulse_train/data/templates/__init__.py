"""Templates: from dialogues and documents to token ids with labels."""
