"""Communication between ranks, and the ways to start them."""
