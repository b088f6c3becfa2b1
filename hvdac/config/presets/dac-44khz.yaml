# The paper's model and training: 44.1 kHz at 8 kbit/s. Every other setting has the paper's value
# as its default; `hvdac config dac-44khz` prints them all.
task: codec
batch_size: 72
steps: 400000
