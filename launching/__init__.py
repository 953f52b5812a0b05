"""Launches jobs with XManager."""
