"""Reading videos, cameras and streams, and recording them."""
