"""Building blocks that write nodes. A target picks among them."""
