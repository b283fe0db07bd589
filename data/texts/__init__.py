"""Datasets of texts and chats, which go through a published tokenizer."""
