"""Published models on our layers: fetching them, running them, and tuning parts of them."""
