"""Choosing how each weight is stored, by running compressed models on samples."""
