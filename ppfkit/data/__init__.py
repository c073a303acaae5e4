"""Event sequences, their time axis, and their readers and writers."""
