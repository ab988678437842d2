"""What a target refuses and why, and the placement that follows."""
