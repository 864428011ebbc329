"""Scores from per-sample outcomes, for every bootstrap resample at once."""
