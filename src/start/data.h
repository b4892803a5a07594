// The run's tokens, and what they mean. Whatever can be wrong with them is found before any memory is taken.
#pragma once

#include "src/data/loader.h"
#include "src/data/vocabulary.h"
#include "src/start/origin.h"

struct Data {
  // Opens the data, and gives the settings what only the data can say: the tokenizer, and the length of its rows.
  Data(Group& world, const Origin& origin, Settings& settings, Notices& notices);
  // Once the settings are complete, this checks that the data suits them and that all ranks have the same of both.
  void check(Group& world, const Origin& origin, const Settings& settings, Notices& notices);

  // Which of the training data makes up each step.
  Loader training_order(const Settings& settings) const;

  Corpus train, val;
  DataFingerprint fingerprint;           // Of the training data.
  bool is_new = true;                    // It is false if a resumed run has the training data that it had.
  i64 val_batches = 0;                   // As many as were asked for, if the data has that many.
  std::optional<Vocabulary> vocabulary;  // For samples.
  TokenizerFiles tokenizer_files;        // Only the leader has them.

 private:
  bool open_for(const Origin& origin, Settings& settings);
  void open(Settings& settings);
  void settle_tokenizer(const Origin& origin, Settings& settings, Notices& notices);
  void take_row_length(Settings& settings) const;
  void count_val_batches(const Settings& settings, Notices& notices);
  void check_tokens(const Settings& settings, int ranks, Notices& notices) const;
  void read_tokenizer_files(const Origin& origin, const Settings& settings, bool data_suits_model);

  // These are in data_checks.cpp.
  void check_change(const Origin& origin, const Settings& settings, Notices& notices) const;
  bool check_tokenizers(const std::string& tokenizer, const Origin& origin, const Settings& settings) const;
  void refuse_records() const;
  void check_overlap(const Origin& origin, const Settings& settings, Notices& notices);

  bool is_open_ = false;
  std::string models_tokenizer_;  // A model with weights may have brought one.
};

// Do two names or globs stand for the same files?
bool is_same_data(const std::string& pattern, const std::string& other);
void check_borrowed_tokenizer(const Origin& origin, const Settings& settings);
