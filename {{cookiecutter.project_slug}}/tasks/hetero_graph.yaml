# Any flag of `python train.py --help` can be set here. Flags win over this file.
epochs: 50
batch_size: 64  # over all ranks
lr: 3e-3
weight_decay: 0.05
