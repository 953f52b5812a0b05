"""Scorers, which judge a model's answers. Each task has one."""
