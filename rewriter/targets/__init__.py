"""What a target refuses and why, and the placement and build command that follow."""
