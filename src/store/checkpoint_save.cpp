// Saving. Whenever the job is killed, the newest folder named step_N is whole:
//   write and sync the shards in a temporary folder; agree that all ranks did; write the manifest;
//   rename the folder; sync its parent. Only then does shelf.h remove old checkpoints.

#include "src/store/checkpoint.h"
#include "src/store/safetensors.h"

namespace {

constexpr const char* temporary_prefix = "tmp_";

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

void write_shard(const Fsdp& fsdp, const fs::path& folder, ShardFile& file) {
  const std::vector<Piece> pieces = fsdp.layout.pieces(fsdp.comm.rank());
  std::vector<std::pair<std::string, Shape>> tensors;
  for (const Piece& piece : pieces) {
    for (const auto& [state, suffix] : saved_states) tensors.push_back({piece.parameter->name + suffix, {piece.count}});
  }

  SafetensorsWriter writer(folder / file.name, tensors);
  for (const Piece& piece : pieces) {
    for (const auto& [state, suffix] : saved_states) {
      const std::vector<float> values = read_state(fsdp, state, piece.unit, piece.in_unit());
      require_finite(values, piece.parameter->name + suffix);
      writer.append(values);
    }
  }
  writer.sync();
  file.bytes = writer.bytes();
  file.checksum = writer.checksum();
}

void write_tokenizer(Checkpoint& checkpoint, const TokenizerFiles& files) {
  for (const auto& [name, contents] : files) {
    make_folder(checkpoint.tokenizer_folder());
    write_file(checkpoint.tokenizer_folder() / name, contents);
    checkpoint.manifest.tokenizer_checksums[name] = checksum(contents);
  }
}

}  // namespace

void remove_temporaries(const fs::path& run) {
  std::error_code ignored;  // What stays costs only space, and the next job tries again.
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator(checkpoints_of(run), ignored)) {
    if (entry.path().filename().string().starts_with(cat(temporary_prefix, "step_"))) found.push_back(entry.path());
  }
  for (const fs::path& folder : found) fs::remove_all(folder, ignored);
}

// It is renamed first, because half a removal must not look like a damaged checkpoint.
void remove_checkpoint(const fs::path& folder) {
  const fs::path doomed = with_prefix(temporary_prefix, folder);
  std::error_code ignored;
  fs::rename(folder, doomed, ignored);
  fs::remove_all(doomed, ignored);
}

void set_aside(const fs::path& folder) {
  fs::path name = with_prefix("damaged_", folder);
  while (is_there(name)) name += "_";
  rename_durably(folder, name);
}

void save_checkpoint(const Fsdp& fsdp, Manifest manifest, const TokenizerFiles& tokenizer, const fs::path& run) {
  Group& group = fsdp.comm.host();
  const fs::path folder = checkpoint_folder(run, manifest.step), temporary = with_prefix(temporary_prefix, folder);
  Checkpoint checkpoint{temporary, std::move(manifest)};
  try {
    group.on_leader([&] {
      fs::remove_all(temporary);
      make_folder(temporary);
    });

    ShardFile mine = describe_shard(fsdp.layout, group.rank());
    group.agree([&] {
      if (!mine.ranges.empty()) write_shard(fsdp, temporary, mine);
    });
    const std::vector<i64> sizes = group.collect(mine.bytes);
    const std::vector<std::string> checksums = group.collect(mine.checksum);

    group.on_leader([&] {
      for (int rank = 0; rank < group.size(); ++rank) {
        if (sizes[rank] == 0) continue;
        ShardFile& file = checkpoint.manifest.files.emplace_back(describe_shard(fsdp.layout, rank));
        file.bytes = sizes[rank];
        file.checksum = checksums[rank];
        if (File(temporary / file.name, File::Mode::read).size() != file.bytes)
          throw Error(file.name, " changed while it was being saved.");
      }
      write_tokenizer(checkpoint, tokenizer);
      write_file(temporary / "manifest.json", to_text(checkpoint.manifest));
      if (is_there(folder)) set_aside(folder);
      rename_durably(temporary, folder);
    });
  } catch (const Error&) {
    if (group.is_leader()) remove_temporaries(run);  // If the disk is full, this is what the next try needs.
    throw;
  }
}
