"""What a model shows of itself: its summary, its values and its program."""
