"""One pure training step, and the proof that it keeps the policy."""
