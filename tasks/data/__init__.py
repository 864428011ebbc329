"""Readers that list a data set's samples. None imports torch, so a finished table returns at once."""
