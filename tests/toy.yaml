task: toy:Toy
batch_size: 7
steps: 12
log_every: 1
valid_every: 4
