"""Pictures in chats, as a vision-language model's own processor prepares them."""
