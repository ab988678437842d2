"""All that a user reads: terminal, JSON, HTML and JUnit."""
