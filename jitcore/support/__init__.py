"""Small helpers that both the models half and the arrays half use."""
