"""Choices that are made by trying: the plan and the learning rate."""
