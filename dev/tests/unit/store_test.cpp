// The readers of safetensors files and manifests, on files that are cut, mislabelled or crafted.
#include "dev/tests/scratch.h"
#include "src/checkpoint/manifest.h"
#include "src/hf/safetensors.h"
#include "src/model/family.h"
#include "src/setup/saved_settings.h"

namespace {

using Store = ScratchTest;

std::string safetensors(const std::string& header, const std::string& data) {
  const u64 length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

TEST_F(Store, EveryCutOfASafetensorsFileIsRefused) {
  {
    SafetensorsWriter writer(folder / "a", {{"x", {2}}, {"y", {1, 3}}});
    writer.append(std::vector<float>{1, 2, 3, 4, 5});
  }
  std::vector<float> values(2);
  SafetensorsReader(folder / "a").read("y", 1, values);
  EXPECT_EQ(values, (std::vector<float>{4, 5}));
  for (i64 size = std::ssize(get(folder / "a")) - 1; size >= 0; --size) {
    fs::resize_file(folder / "a", size);
    EXPECT_TRUE(has(error_of([&] { SafetensorsReader(folder / "a"); }), "cut short"));
  }
}

TEST_F(Store, HalfPrecisionIsWidenedExactly) {
  const std::uint16_t bits[] = {0x3c00, 0xc100, 0x0001, 0x7bff, 0x7c00};
  put(folder / "a", safetensors(R"({"x":{"dtype":"F16","shape":[5],"data_offsets":[0,10]}})",
                                {reinterpret_cast<const char*>(bits), 10}));
  std::vector<float> values(5);
  SafetensorsReader(folder / "a").read("x", 0, values);
  EXPECT_EQ(values, (std::vector<float>{1, -2.5, 0x1p-24, 65504, INFINITY}));
}

TEST_F(Store, CraftedHeadersAreRefused) {
  const auto tensor = [](const char* shape, const char* offsets) {
    return cat(R"({"x":{"dtype":"F32","shape":)", shape, R"(,"data_offsets":)", offsets, "}}");
  };
  for (const std::string& header :
       {tensor("[4294967296,4294967296]", "[0,0]"), tensor("[-1]", "[0,4]"), tensor("[1]", "[4,0]"),
        tensor("[2]", "[0,4]"), tensor("[1.5]", "[0,4]"), tensor("[1]", "[0,18446744073709551615]"), tensor("[1]", "7"),
        std::string("[1]"), "{\"x\":" + std::string(100'000, '[')}) {
    put(folder / "crafted", safetensors(header, "12345678"));
    EXPECT_TRUE(has(error_of([&] { SafetensorsReader(folder / "crafted"); }), "crafted")) << header.substr(0, 80);
  }
}

TEST_F(Store, JsonDepthIsCountedOutsideStrings) {
  const auto refusal = [](const std::string& value) {
    return error_of([&] { use_json("a.json", "{\"x\":" + value + "}", [](const Json&) {}); });
  };
  EXPECT_EQ(refusal(std::string(31, '[') + std::string(31, ']')), "(no error)");
  EXPECT_TRUE(has(refusal(std::string(32, '[') + std::string(32, ']')), "the limit is 32 levels"));
  EXPECT_EQ(refusal("\"\\\"" + std::string(99, '[') + "\""), "(no error)");
}

TEST_F(Store, CraftedManifestsAreRefused) {
  const Json good = Json::parse(get("dev/tests/data/format_1/checkpoints/step_00000003/manifest.json"));
  const auto refusal = [&](const char* pointer, const Json& value) {
    Json json = good;
    json[Json::json_pointer(pointer)] = value;
    json.erase("checksum");
    json["checksum"] = checksum(json.dump());
    return error_of([&] {
      const Checkpoint checkpoint{"", parse_manifest("manifest.json", json.dump())};
      checkpoint.require_cover(
          make_layout(restore_settings("manifest.json", ".", checkpoint.manifest.settings).settings.model, 1));
    });
  };
  EXPECT_EQ(refusal("/step", 4), "(no error)");
  EXPECT_TRUE(has(refusal("/step", -1), "whole number"));
  EXPECT_TRUE(has(refusal("/settings/width", 1e30), "--width"));
  EXPECT_TRUE(has(refusal("/settings/layers", nullptr), "size of"));
  EXPECT_TRUE(has(refusal("/settings/vocab", 1'000'000), "does not cover wte.weight"));
  EXPECT_TRUE(has(refusal("/files/0/name", "../other"), "outside its folder"));
  EXPECT_TRUE(has(refusal("/files/0/bytes", 100), "whole number"));
  EXPECT_TRUE(has(refusal("/files/0/ranges/wte.weight/0", 1), "gap"));
}

}  // namespace
