"""What the built-in passes do to a model: rewrite rules by topic, and weight compression."""
