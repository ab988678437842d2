"""What the public functions return: plain values, which the JSON report holds field for field."""
