"""Starting runs of train_gpt, and reading what they wrote."""
