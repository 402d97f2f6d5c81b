"""The checks of smoke.py. They run the real train.py on a wrapped task, and patch nothing."""
