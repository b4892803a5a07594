"""`python -m train_gpt_tools` is `train-gpt-tools`."""

from train_gpt_tools.cli import main

main()
