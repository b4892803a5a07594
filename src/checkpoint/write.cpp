// Saving. Whenever the job is killed, the newest folder named step_N is whole:
//   write and sync the shards in a temporary folder; agree that all ranks did; write the manifest;
//   rename the folder; sync its parent. Only then are old checkpoints removed.

#include "src/checkpoint/checkpoint.h"
#include "src/hf/safetensors.h"

namespace {

constexpr const char* temporary_prefix = "tmp_";

// A shard is written a little at a time, and synced every so often. So no one call takes long, and a slow disk can be
// told from a dead one.
constexpr i64 elements_in_a_write = i64{1} << 18, elements_between_syncs = i64{1} << 25;

fs::path with_prefix(const std::string& prefix, const fs::path& folder) {
  return folder.parent_path() / (prefix + folder.filename().string());
}

// Any rank can tell what any other will write. A rank that owns only padding has no ranges, and no file.
ShardFile describe_shard(const Layout& layout, int rank) {
  ShardFile file;
  file.name = cat("rank_", std::setw(5), std::setfill('0'), rank, ".safetensors");
  for (const Piece& piece : layout.pieces(rank)) {
    file.ranges[piece.parameter->name] = {piece.first, piece.first + piece.count};
  }
  return file;
}

void write_tokenizer(Checkpoint& checkpoint, const TokenizerFiles& files) {
  for (const auto& [name, contents] : files) {
    make_folder(checkpoint.tokenizer_folder());
    write_file(checkpoint.tokenizer_folder() / name, contents);
    checkpoint.manifest.tokenizer_checksums[name] = checksum(contents);
  }
}

}  // namespace

// What stays costs only space, and the next job tries again.
void remove_temporaries(const fs::path& run) {
  std::error_code ignored;
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator(checkpoints_of(run), ignored)) {
    if (entry.path().filename().string().starts_with(cat(temporary_prefix, "step_"))) found.push_back(entry.path());
  }
  for (const fs::path& folder : found) remove_folder(folder);
}

// It is renamed first, because half a removal must not look like a damaged checkpoint.
void remove_checkpoint(const fs::path& folder) {
  const fs::path doomed = with_prefix(temporary_prefix, folder);
  std::error_code ignored;
  fs::rename(folder, doomed, ignored);
  remove_folder(doomed);
}

void set_aside(const fs::path& folder) {
  fs::path name = with_prefix("damaged_", folder);
  while (is_there(name)) name += "_";
  rename_durably(folder, name);
}

ShardFile write_shard(const Layout& layout, int rank, const StateReader& read, const fs::path& run, i64 step) {
  ShardFile file = describe_shard(layout, rank);
  if (file.ranges.empty()) return file;
  const std::vector<Piece> pieces = layout.pieces(rank);
  std::vector<std::pair<std::string, Shape>> tensors;
  for (const Piece& piece : pieces) {
    for (const auto& [state, suffix] : saved_states) tensors.push_back({piece.parameter->name + suffix, {piece.count}});
  }

  const fs::path temporary = with_prefix(temporary_prefix, checkpoint_folder(run, step));
  make_folder(temporary);
  SafetensorsWriter writer(temporary / file.name, tensors);
  i64 unsynced = 0;
  for (const Piece& piece : pieces) {
    for (const auto& [state, suffix] : saved_states) {
      for (i64 done = 0; done < piece.count; done += elements_in_a_write) {
        const i64 count = std::min(elements_in_a_write, piece.count - done);
        const std::vector<float> values = read(state, {piece.parameter, piece.first + done, count, piece.unit});
        require_finite(values, piece.parameter->name + suffix);
        writer.append(values);
        unsynced += count;
        if (unsynced < elements_between_syncs) continue;
        writer.sync();
        unsynced = 0;
      }
    }
  }
  writer.sync();
  file.bytes = writer.bytes();
  file.checksum = writer.checksum();
  return file;
}

std::vector<ShardFile> describe_shards(const Layout& layout, const std::vector<i64>& sizes,
                                       const std::vector<std::string>& checksums) {
  std::vector<ShardFile> files;
  for (int rank = 0; rank < layout.ranks; ++rank) {
    if (sizes[rank] == 0) continue;
    ShardFile& file = files.emplace_back(describe_shard(layout, rank));
    file.bytes = sizes[rank];
    file.checksum = checksums[rank];
  }
  return files;
}

void commit_checkpoint(Manifest manifest, const TokenizerFiles& tokenizer, const fs::path& run) {
  const fs::path folder = checkpoint_folder(run, manifest.step), temporary = with_prefix(temporary_prefix, folder);
  for (const ShardFile& file : manifest.files) {
    if (File(temporary / file.name, File::Mode::read).size() != file.bytes)
      throw Error(file.name, " changed while it was being saved.");
  }
  Checkpoint checkpoint{temporary, std::move(manifest)};
  write_tokenizer(checkpoint, tokenizer);
  write_file(temporary / "manifest.json", to_text(checkpoint.manifest));
  if (is_there(folder)) set_aside(folder);
  rename_durably(temporary, folder);
}
