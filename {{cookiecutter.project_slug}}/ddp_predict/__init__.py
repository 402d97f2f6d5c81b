"""What predict.py is made of: the trained task, the batches of new inputs, and the output file."""
