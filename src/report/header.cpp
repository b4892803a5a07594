#include "src/report/header.h"

#include <cmath>

static std::string amount_of_data(const Corpus& corpus, const DataConfig& config) {
  if (corpus.is_packed()) return cat(counted(corpus.rows(), "packed row"), ", ", config.batch_tokens / config.seq_len);
  return cat(with_commas(corpus.size()), " tokens, ", with_commas(config.batch_tokens));
}

std::vector<std::string> header_lines(const Settings& settings, const Backend& backend, const Data& data, i64 ranks) {
  const Json named = to_json(settings);
  const ModelConfig& model = settings.model;
  TrainingConfig unsharded = settings;
  unsharded.sharding.stage = 0;
  const Plan plan = make_plan(settings, ranks);
  const Bytes baseline = make_plan(unsharded, ranks).bytes;

  std::vector<std::string> lines{cat("device    ", backend.description)};
  if (settings.device.is_gpu()) lines.push_back(cat("libraries ", backend.libraries));
  lines.push_back(cat("sharding  stage ", settings.sharding.stage, " on ", counted(ranks, "rank"), ", ",
                      named["reduce"].get<std::string>(), " reduction, ", named["precision"].get<std::string>()));
  lines.push_back(cat("model     ", settings.model_name, ": ", with_commas(plan.parameters), " parameters, ",
                      model.layers, " layers, width ", model.width, ", vocabulary ", model.vocab));
  if (const LoraConfig& lora = settings.lora; lora.is_on()) {
    lines.push_back(cat("LoRA      rank ", lora.rank, ", alpha ", lora.alpha, ", on ",
                        lora.modules.empty() ? "every matrix of the blocks" : lora.modules, ": ",
                        with_commas(plan.trained_parameters), " parameters are trained"));
  }
  lines.push_back(cat("memory    ", in_bytes(plan.bytes.total()), " a rank, of which state ",
                      in_bytes(plan.bytes.lasting()), " (unsharded: ", in_bytes(baseline.total()), " and ",
                      in_bytes(baseline.lasting()), ")"));
  if (settings.optimizer.steps > 0 && data.train.size() > 0)
    lines.push_back(cat("data      ", data.train.name(), ": ", amount_of_data(data.train, settings.data), " a step"));
  lines.push_back(cat("output    ", settings.output.folder));
  return lines;
}

std::string explain_demonstration(double loss) {
  return cat("A loss of ", fixed(loss, 2), " means that the model is as unsure of the next byte as if it chose among ",
             fixed(std::exp(loss), 1),
             ", down from 256.\nIt has learned which letters go together, but not yet words, ",
             "so the sample is gibberish. For words, in about a minute:\n  ",
             "mpirun -np 2 ./train_gpt --model llama:tiny --steps 600 --batch-tokens 1024 --temperature 0.3 ",
             "--prompt She --generate 200\n");
}
