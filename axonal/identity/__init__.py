"""Describing things by value, so that no run or program is ever taken for another."""
