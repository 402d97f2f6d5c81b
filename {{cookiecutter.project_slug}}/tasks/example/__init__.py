"""What the example task.py uses to read its data. Delete this folder when your own task no longer imports it."""
