"""Reading a row of any known shape as a chat."""
