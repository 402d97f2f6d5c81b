"""What runs inside each process of the command. Each module has an `install()`, which boot/ calls."""
