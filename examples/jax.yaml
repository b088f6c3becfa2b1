task: jax_forecaster:Forecaster
batch_size: 64
steps: 500
valid_every: 100
