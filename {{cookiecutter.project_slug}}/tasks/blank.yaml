# Any flag of `python train.py --help` can be set here. Flags win over this file.
epochs: 10
batch_size: 64  # over all ranks
schedule: constant
# These are the defaults of torch.optim.AdamW.
optimizer: adamw
lr: 1e-3
weight_decay: 0.01
