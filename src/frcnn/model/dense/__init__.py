"""The one-stage head, in which every cell of every level gives a box and its class scores."""
