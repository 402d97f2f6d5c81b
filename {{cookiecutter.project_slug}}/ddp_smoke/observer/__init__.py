"""Examines any training command on the CPU, with pretend GPUs. It needs nothing else of the project.

`inside/` runs in each of the command's processes, and records events. `checks/` reads those, and makes findings.
"""
