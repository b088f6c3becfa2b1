task: codec
batch_size: 8
steps: 400
from_codes:
  track: auto
phases:
  reconstruction: null
