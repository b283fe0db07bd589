"""Deciding what each column means from all of its values, and giving it that type."""
