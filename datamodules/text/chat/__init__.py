"""Chats: from rows to tokens with loss masks, and on to batches."""
