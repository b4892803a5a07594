"""The tools around train_gpt: all that is not training. cli.py lists the verbs."""
