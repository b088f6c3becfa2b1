"""Fast implementations of convolutions and pointwise functions. They know no model."""
