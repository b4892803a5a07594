#include "src/run/header.h"

#include <cmath>

#include "src/plan/machines.h"

static std::string amount_of_data(const Corpus& corpus, const DataConfig& config) {
  if (corpus.is_packed()) return cat(counted(corpus.rows(), "packed row"), ", ", config.batch_tokens / config.seq_len);
  return cat(with_commas(corpus.size()), " tokens, ", with_commas(config.batch_tokens));
}

static std::string amount_of_validation(const Run& run, const ScoredSet& set) {
  const Loader order = set.order(run.settings);
  const Corpus& val = set.corpus;
  const i64 scored = set.sequences(run.settings);
  const std::string amount = val.row_length() > 0 ? cat(with_commas(scored), " of ", counted(val.rows(), "row"))
                                                  : cat(with_commas(scored * run.settings.data.seq_len), " of ",
                                                        with_commas(val.size()), " tokens");
  const char* where = order.is_spread() ? ", evenly spread" : ", from the start";
  return amount + (scored < order.windows() ? where : "");
}

static void log_data(Log& log, const Run& run) {
  const Settings& settings = run.settings;
  const Corpus& train = run.data.train;
  const bool trains = settings.optimizer.steps > 0 && train.size() > 0;
  if (trains) log.say(cat("data      ", train.name(), ": ", amount_of_data(train, settings.data), " a step"));
  if (trains && run.mixture) {
    const DataSources at_end = run.mixture->sources_before(run.sequence_after(settings.optimizer.steps));
    for (size_t i = 0; i < at_end.size(); ++i) {
      const DataSource& source = at_end[i];
      const double epochs = static_cast<double>(source.place) / run.training_order().windows_in(source.extent);
      log.say(cat("source    ", source.name, ": ", std::setprecision(3), 100 * run.mixture->share(i),
                  "% of the sequences, from ", with_commas(source.extent), train.row_length() > 0 ? " rows" : " tokens",
                  ", for ", fixed(epochs, 2), " epochs by the run's end"));
    }
  }
  for (const ScoredSet& set : run.data.val) {
    if (set.batches == 0) continue;
    log.say(cat(set.is_watched() ? "watches   " : "validates ", set.source.empty() ? set.corpus.name() : set.source,
                ": ", amount_of_validation(run, set)));
  }
}

// What hybrid sharding would save a job that spans hosts without it.
static std::string offer_replicas(const Settings& settings, i64 ranks, const Placement& placement) {
  const i64 hosts = placement.hosts, on_host = placement.ranks_on_every_host;
  if (settings.sharding.replicas > 1 || hosts == 1 || hosts * on_host != ranks || settings.optimizer.steps == 0)
    return "";
  TrainingConfig hybrid = settings;
  hybrid.sharding.replicas = hosts;
  hybrid.sharding.shard_ranks = on_host;
  const i64 G = settings.data.micro_batches();
  hybrid.data.batch_tokens = round_up(G, ranks) * settings.data.micro_batch_tokens();
  const double now = host_bytes(settings, ranks, {on_host, on_host}),
               then = host_bytes(hybrid, ranks, {on_host, on_host});
  if (then > 0.9 * now) return "";
  return cat("This job spans ", hosts, " hosts, and each sends ", in_bytes(now), " a step. With --replicas ", hosts,
             G % ranks == 0 ? "" : cat(" --batch-tokens ", hybrid.data.batch_tokens), " it would send ", in_bytes(then),
             ", and a rank would need ", in_bytes(make_plan(hybrid, ranks).bytes.total()),
             " of memory. That run has other bits than this one, and those too are the same on any ranks.");
}

std::string computed_on(const Run& run, const Backend& backend) {
  return cat(backend.hardware, ", train_gpt ", build_id(), ", ", text_of_flag(run.settings, "reduce"), " reduction");
}

void log_header(Log& log, const Run& run, const Backend& backend, i64 ranks, const StateCopy& copy,
                const Messages& messages) {
  const Settings& settings = run.settings;
  const ModelConfig& model = settings.model;
  TrainingConfig unsharded = settings;
  unsharded.sharding.stage = 0;
  const Plan plan = make_plan(settings, ranks);
  const Bytes baseline = make_plan(unsharded, ranks).bytes;

  const Json named = to_json(run);
  OrderedJson weights = OrderedJson::object();
  for (const DataSource& source : run.data.sources) weights[source.name] = source.weight;
  log.record({{"event", "start"},
              {"parameters", plan.parameters},
              {"trained_parameters", plan.trained_parameters},
              {"ranks", ranks},
              {"stage", named["stage"]},
              {"device", named["device"]},
              {"precision", named["precision"]},
              {"computed_on", computed_on(run, backend)},
              {"data_changed", run.past.resumed && run.data.is_new},
              {"scored_on", run.scored_on},
              {"source_weights", weights},
              {"run", run.past.record.id},
              {"branched_from", run.past.is_branch ? Json(run.model.status.run) : Json()},
              {"settings", named},
              {"roles", roles_as_json()}});

  log.say(cat("device    ", backend.description));
  if (settings.device.is_gpu()) log.say(cat("libraries ", backend.libraries));
  log.say(cat("sharding  stage ", settings.sharding.stage, " on ", counted(ranks, "rank"), ", ",
              named["reduce"].get<std::string>(), " reduction, ", named["precision"].get<std::string>()));
  if (const i64 R = settings.sharding.replicas, S = settings.sharding.shard_ranks; R > 1) {
    log.say(cat("replicas  ", R, " groups of ", settings.data.micro_batches() / R, " of the step's micro-batches, on ",
                counted(ranks / S, "shard group"), " of ", counted(S, "rank"),
                run.placement.ranks_on_every_host % S == 0 ? "" : "; a shard group spans hosts"));
  }
  log.say(cat("model     ", settings.model_name, ": ", with_commas(plan.parameters), " parameters, ", model.layers,
              " layers, width ", model.width, ", vocabulary ", model.vocab));
  if (const LoraConfig& lora = settings.lora; lora.is_on()) {
    log.say(cat("LoRA      rank ", lora.rank, ", alpha ", lora.alpha, ", on ",
                lora.modules.empty() ? "every matrix of the blocks" : lora.modules, ": ",
                with_commas(plan.trained_parameters), " parameters are trained",
                lora.quantize == Quantize::nf4 ? ", over frozen blocks in 4 bits" : ""));
  }
  log.say(cat("memory    ", in_bytes(plan.bytes.total()), " a rank, of which state ", in_bytes(plan.bytes.state()),
              " (unsharded: ", in_bytes(baseline.total()), " and ", in_bytes(baseline.state()), ")"));
  log_data(log, run);
  log.say(cat("output    ", settings.output.folder));
  if (copy.is_reserved()) {
    log.say(cat("saves     in the background, from a copy of ", in_bytes(copy.bytes()), " a rank in host memory"));
  } else if (settings.saves_in_background(run.past.step())) {
    log.say(cat("note      Saves will pause training, because the host has no room to spare for a copy of ",
                in_bytes(copy.bytes()), " a rank. --pause-to-save silences this."));
  }

  if (const std::string offer = offer_replicas(settings, ranks, run.placement); !offer.empty())
    log.say("note      " + offer);

  for (const Messages* some : {&backend.messages, &run.messages, &messages}) {
    for (const std::string& message : *some)
      message.starts_with("WARNING") ? log.warn(message) : log.say("note      " + message);
  }
  log.say("");
}

bool is_demonstration(const Run& run) {
  const Settings& settings = run.settings;
  return settings.model_name == "tiny" && settings.data.train.empty() && !settings.lora.is_on() &&
         settings.optimizer.steps == 200 && run.past.step() == 0;
}

std::string explain_demonstration(double loss) {
  return cat("A loss of ", fixed(loss, 2), " means that the model is as unsure of the next byte as if it chose among ",
             fixed(std::exp(loss), 1),
             ", down from 256.\nIt has learned which letters go together, but not yet words, ",
             "so the sample is gibberish. For words, in about a minute:\n  ",
             "mpirun -np 2 ./train_gpt --model llama:tiny --steps 600 --batch-tokens 1024 --temperature 0.3 ",
             "--prompt She --generate 200\n");
}
