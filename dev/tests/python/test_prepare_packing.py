"""data/prepare.py --pack: whole conversations with their boundaries, by best fit, and no padding."""

import json
import random
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
from prepared import asked, chat, contents, edit_json, read_packed, read_packed_file, read_rows, turn

from train_gpt_tools.data import packing

PACK_ALL = ("--pack", "--val-tokens", 0)


def of_lengths(run, lengths):
    """Conversations of exactly these numbers of tokens."""
    frame = len(run.tokenizer.encode(asked("a")).ids) + 2
    return [chat("a", "~" * (length - frame)) for length in lengths]


def packed_lengths(run):
    return [[len(conversation) for conversation in row] for row in read_packed(run.out, "train")]


def facts(run):
    return json.loads((run.out / "prepared.json").read_text())


def long_tailed(count):
    rng = random.Random(0)
    return [30 + round(rng.lognormvariate(3.5, 0.9)) for _ in range(count)]


def test_a_row_of_the_given_length_is_filled_to_its_last_token(run):
    length = len(run.tokenizer.encode(asked("a")).ids) + 3
    records, rows = [chat("a", letter) for letter in "bcdef"], [turn("a", letter) for letter in "bcdef"]
    assert run.rows(records, "--pack", "--seq-len", 3 * length - 1) == ["".join(rows[:3]), "".join(rows[3:])]
    assert f"train: 2 rows of up to {3 * length - 1} tokens" in run.output
    assert run.rows(records, "--pack", "--seq-len", 3 * length - 2) == ["".join(rows[:2]), "".join(rows[2:4]), rows[4]]


def test_a_conversation_goes_to_the_fullest_row_that_has_room():
    # The 5 would also fit beside the 70, where first fit would put it.
    assert packing.best_fit([5, 45, 70, 50, 130, 30], 101) == [[2, 5], [0, 1, 3], [4]]
    assert packing.best_fit([5, 45, 70, 50], 100) == [[2], [0, 1, 3]]


def test_packed_files_hold_the_unpacked_conversations_and_are_the_same_each_time(run):
    records = of_lengths(run, long_tailed(60))
    run.rows(records)
    alone, unpacked = {split: read_rows(run.out, split) for split in ("train", "val")}, facts(run)
    words = ("--row-conversations", 4, "--shard-tokens", 1000)
    run.rows(records, *words)
    for split, rows in alone.items():
        packed = [conversation for row in read_packed(run.out, split) for conversation in row]
        assert sorted(packed) == sorted([entry for entry in row if entry != (0, False)] for row in rows)
        assert facts(run)[f"{split}_rows"] == len(read_packed(run.out, split))
        assert facts(run)[f"{split}_conversations"] == unpacked[f"{split}_conversations"] == len(packed)
        assert facts(run)[f"{split}_tokens"] == unpacked[f"{split}_tokens"] == sum(map(len, packed))
    sizes = [sum(len(each) for row in read_packed_file(path) for each in row) for path in run.out.glob("train*.bin")]
    assert len(sizes) > 3
    assert max(sizes) <= 1000

    first = contents(run.out)
    run.rows(records, *words)
    assert contents(run.out) == first


@pytest.mark.parametrize("wanted", [1, 2, 4, 8])
@pytest.mark.parametrize("outliers", [[], [100_000]])
def test_rows_hold_about_as_many_conversations_as_asked(wanted, outliers):
    lengths = long_tailed(400) + outliers
    rows = packing.best_fit(lengths, packing.room_for(wanted, Counter(lengths)))
    assert len(lengths) / len(rows) == pytest.approx(wanted, rel=0.1)


def test_no_row_is_planned_for_more_conversations_than_there_are():
    assert packing.room_for(1000, Counter([30, 50])) == 80


def test_one_very_long_conversation_leaves_the_other_rows_short(run, chat_folder):
    edit_json(chat_folder / "config.json", model_type="llama", max_position_embeddings=8192)
    records = of_lengths(run, [*[100] * 5, 6001, *[100] * 25])
    run.rows(records, *PACK_ALL)
    assert packed_lengths(run) == [[100] * 20, [6001], [100] * 10]
    assert facts(run)["seq_len"] == 6000
    assert (facts(run)["longest_record"], facts(run)["longest_tokens"]) == ("chat.jsonl, line 6", 6001)
    assert "the longest, which is chat.jsonl, line 6, with 6,001. --seq-len" in run.output

    run.rows(records, *PACK_ALL, "--row-conversations", 3)
    assert sorted(packed_lengths(run)) == [*[[100] * 3] * 10, [6001]]


def test_rows_are_divided_to_make_whole_steps(run):
    records = of_lengths(run, [100] * 8)
    in_fours = (*PACK_ALL, "--row-conversations", 4, "--pack-for", "cpu")
    run.rows(records, *in_fours, "--micro-batch", 3)
    assert packed_lengths(run) == [[100] * 2, [100] * 2, [100] * 4]
    run.rows(records, *in_fours, "--micro-batch", 9)
    assert packed_lengths(run) == [[100]] * 8
    assert "must be 1 or more" in run.refusal(records, "--pack-for", "cpu", "--micro-batch", 0)


def test_rows_stay_within_the_context_and_the_given_length(run, chat_folder):
    edit_json(chat_folder / "config.json", model_type="llama", max_position_embeddings=250)
    records = of_lengths(run, [100] * 4)
    for words, seq_len, in_a_row in (
        ((), 250, 2),
        (("--row-conversations", 4), 250, 2),
        (("--row-conversations", 4, "--seq-len", 150), 150, 1),
        (("--row-conversations", 1, "--seq-len", 240), 240, 1),
    ):
        run.rows(records, *PACK_ALL, *words)
        assert (facts(run)["seq_len"], packed_lengths(run)[0]) == (seq_len, [100] * in_a_row)


@pytest.mark.parametrize("length", [2, 1 << 16])
def test_only_one_group_is_read_ahead(length):
    numbers, example = count(), np.ones(length, np.uint32)
    next(packing.packed_rows((example for _ in islice(numbers, 1 << 17)), 100))
    assert next(numbers) == min(packing.GROUP_CONVERSATIONS, packing.GROUP_TOKENS // length)


def test_a_number_of_conversations_implies_packing_and_leaves_text_alone(run, prepare, tokens_of):
    assert "must be 1 or more" in run.refusal([chat("a", "b")], "--row-conversations", 0)
    assert prepare("Some text.", "--row-conversations", 2) == tokens_of("Some text.")
    assert prepare.errors == ""
