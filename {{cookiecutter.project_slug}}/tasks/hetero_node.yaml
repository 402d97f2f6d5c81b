# Any flag of `python train.py --help` can be set here. Flags win over this file.
epochs: 40
batch_size: 256  # seed nodes, over all ranks
lr: 5e-3
weight_decay: 0.05
