"""`hvdac report`: a run's folder as one HTML page. It needs no model, and no framework."""
