"""Preference pairs: two chats to a row, on the machinery for chats."""
