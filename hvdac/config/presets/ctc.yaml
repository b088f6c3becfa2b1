# A small speech recogniser, from a store's log-mel frames or its codes.
task: ctc
batch_size: 32
steps: 2000
log_every: 100
valid_every: 500
