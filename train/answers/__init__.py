"""Answers from a model that is being trained or evaluated, and their scores."""
