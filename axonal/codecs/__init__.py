"""How raw columns and files become numbers. Each kind of input has its codec, in one file."""
