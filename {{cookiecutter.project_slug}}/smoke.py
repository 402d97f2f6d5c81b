"""Check on the CPU that distributed training is right. Each line says only what was checked.

    python smoke.py [flags of train.py] [--edited-gradient]
    python smoke.py [--gpus N] -- COMMAND...

The first form runs this project's train.py, with your edits, on a small slice of the data. --edited-gradient accepts
a loop that gives the optimizer another gradient than the loss's on purpose.

The second form examines any training command, such as `torchrun --nproc_per_node=4 my_train.py`, on pretend GPUs.
"""

import sys

if __name__ == "__main__":
    if "--" in sys.argv:  # each form imports only its own part, since the observer needs neither torch nor train.py
        from ddp_smoke.observer import command

        command.main()
    else:
        from ddp_smoke import project

        project.main(__doc__)
