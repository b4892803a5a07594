"""From text, records and conversations to the files that train_gpt trains on. prepare.py is the verb."""
