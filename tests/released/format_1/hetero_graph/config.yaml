epochs: 3
lr: 3e-3
weight_decay: 0.05
batch_size: 500
hidden: 4
layers: 1
