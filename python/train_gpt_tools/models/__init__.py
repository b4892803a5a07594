"""Models outside train_gpt: fetching them, converting them, and generating from them."""
