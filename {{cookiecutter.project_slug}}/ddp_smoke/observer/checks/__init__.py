"""From events to findings. Each module has a `check(run)`. None imports torch, which would cost seconds."""
