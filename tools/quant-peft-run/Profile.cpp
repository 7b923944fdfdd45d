//===- Profile.cpp - The time of each kernel ------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Profile.h"

#include "quant-peft/Support/File.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdio>
#include <map>

using namespace qpf;

static double getSeconds(const qpf_launch &launch) {
  return launch.end_seconds - launch.start_seconds;
}

static double getLeastSeconds(const qpf_launch &launch,
                              const Roofline &roofline) {
  return roofline.getSeconds(static_cast<double>(launch.bytes),
                             static_cast<double>(launch.cycles));
}

void Profile::record(void *profile, const qpf_launch *launch) {
  auto &calls = static_cast<Profile *>(profile)->calls;
  if (calls.empty() || launch->start_seconds == 0)
    calls.emplace_back();
  calls.back().push_back(*launch);
}

/// With `*` for each number, and no control codes for the terminal.
static std::string generalize(std::string_view layer) {
  std::string pattern;
  for (unsigned char character : layer) {
    if (!std::isdigit(character))
      pattern += std::iscntrl(character) ? '?' : static_cast<char>(character);
    else if (!pattern.ends_with('*'))
      pattern += '*';
  }
  return pattern;
}

namespace {
struct Row {
  std::string kind, layer;
  int count = 0;
  double seconds = 0, leastSeconds = 0, bytes = 0, products = 0;

  void add(const qpf_launch &launch, double taken, const Roofline &roofline) {
    ++count;
    seconds += taken;
    leastSeconds += getLeastSeconds(launch, roofline);
    bytes += static_cast<double>(launch.bytes);
    products += static_cast<double>(launch.products);
  }
};
} // namespace

void Profile::printTable(const Roofline &roofline) const {
  std::map<std::pair<uint64_t, std::string>, Row> groups;
  Row total{"all", ""};
  for (size_t i = 0; !calls.empty() && i < calls.front().size(); ++i) {
    std::vector<double> times;
    for (const std::vector<qpf_launch> &call : calls)
      if (i < call.size())
        times.push_back(getSeconds(call[i]));
    std::ranges::sort(times);
    const qpf_launch &launch = calls.front()[i];
    std::string layer = generalize(launch.layer);
    Row &row = groups
                   .try_emplace({launch.kernel, layer},
                                Row{generalize(launch.kind), launch.layer})
                   .first->second;
    row.layer =
        row.layer == launch.layer && std::ranges::none_of(row.layer, ::iscntrl)
            ? row.layer
            : layer;
    for (Row *sum : {&row, &total})
      sum->add(launch, times[times.size() / 2], roofline);
  }

  std::vector<Row> rows = {total};
  for (const auto &[key, row] : groups)
    rows.push_back(row);
  std::ranges::sort(rows, std::greater(), &Row::seconds);
  std::printf("Memory reads at %.1f GB/s; %d threads at %.2f GHz; medians of "
              "%zu calls\n",
              roofline.bytesPerSecond / 1e9, roofline.threads,
              roofline.cyclesPerSecond / 1e9, calls.size());
  std::printf("%9s %6s %5s %9s %7s %7s %8s  %-11s %s\n", "ms", "Share", "Runs",
              "MB", "GB/s", "GMAC/s", "Roofline", "Kernel", "Layer");
  for (const Row &row : rows)
    if (row.count)
      std::printf("%9.3f %5.1f%% %5d %9.3f %7.1f %7.1f %7.0f%%  %-11s %s\n",
                  row.seconds * 1e3, row.seconds / total.seconds * 100,
                  row.count, row.bytes / 1e6, row.bytes / row.seconds / 1e9,
                  row.products / row.seconds / 1e9,
                  row.leastSeconds / row.seconds * 100, row.kind.c_str(),
                  row.layer.c_str());
}

Status Profile::writeTrace(const char *path, const Roofline &roofline) const {
  std::vector<const std::vector<qpf_launch> *> byLength;
  byLength.reserve(calls.size());
  for (const std::vector<qpf_launch> &call : calls)
    byLength.push_back(&call);
  std::ranges::sort(byLength, {},
                    [](const auto *call) { return call->back().end_seconds; });

  nlohmann::json events = nlohmann::json::array();
  for (const qpf_launch &launch :
       calls.empty() ? std::vector<qpf_launch>() : *byLength[calls.size() / 2])
    events.push_back({{"name", *launch.layer ? launch.layer : launch.kind},
                      {"cat", launch.kind},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"ts", launch.start_seconds * 1e6},
                      {"dur", getSeconds(launch) * 1e6},
                      {"args",
                       {{"kernel", launch.kernel},
                        {"bytes", launch.bytes},
                        {"products", launch.products},
                        {"roofline", getLeastSeconds(launch, roofline) /
                                         getSeconds(launch)}}}});
  OutputFile file(path);
  file.append(nlohmann::json{{"traceEvents", events}}.dump(
      /*indent=*/-1, ' ', /*ensure_ascii=*/false,
      nlohmann::json::error_handler_t::replace));
  return file.commit();
}
