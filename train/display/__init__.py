"""What a run shows: the progress bar and plots."""
