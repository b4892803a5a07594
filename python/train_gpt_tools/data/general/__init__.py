"""Built-in general conversations, all model-written. They show and prevent forgetting in a fine-tune.

scored.jsonl   short questions with short answers, on which the loss is watched
replayed.txt   other prompts, which the model that is to be tuned answers itself
"""

from pathlib import Path

from train_gpt_tools.command import BadInput

SCORED = Path(__file__).with_name("scored.jsonl")
REPLAYED = Path(__file__).with_name("replayed.txt")


def replay_prompts() -> list[str]:
    return REPLAYED.read_text("utf-8").splitlines()


def check_replay_count(count: int) -> None:
    if not 1 <= count <= (most := len(replay_prompts())):
        raise BadInput(
            f"there are {most} built-in prompts, so the replay can have 1 to {most} conversations. "
            "For more, give finetune a file of general conversations beside your own."
        )
