"""Looking at models without changing them: what one holds, and how two differ."""
