"""How raw columns and files become numbers, and whether two datasets agree on that."""
