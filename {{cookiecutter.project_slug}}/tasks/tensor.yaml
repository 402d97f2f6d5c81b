# Any flag of `python train.py --help` can be set here. Flags win over this file.
epochs: 60
batch_size: 128  # over all ranks
lr: 3e-3
weight_decay: 0.05
