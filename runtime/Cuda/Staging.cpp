//===- Staging.cpp - Tensors that are not on the GPU ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Staging.h"

#include <algorithm>
#include <cstring>
#include <numeric>

using namespace qpf;
using namespace qpf::runtime;
using namespace qpf::runtime::cuda;
using Residence = Device::Residence;

/// The system cannot page it out. Beyond it, the driver copies in pieces.
static constexpr uint64_t maxPinnedBytes = 32 << 20;

Status Staging::place(const Function &function,
                      const std::vector<Bytes> &given) {
  tensors = given;
  numInputs = function.input_count;
  residences.clear();
  places.clear();
  std::vector<size_t> owners(tensors.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const qpf_parameter &parameter = function.parameters[i];
    Result<Residence> residence = device.locate(tensors[i], parameter.name);
    if (!residence)
      return residence.getFailure();
    residences.push_back(*residence);
    places.push_back(const_cast<char *>(tensors[i].data()));
    if (parameter.donor >= 0)
      owners[parameter.donor] = i;
  }
  isUsed = std::ranges::any_of(
      residences, [](Residence each) { return each != Residence::Usable; });

  enum Kind : uint8_t { Input, Both, Output, Unpinned };
  std::vector<std::pair<Kind, size_t>> staged;
  uint64_t room = maxPinnedBytes;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (residences[i] == Residence::Usable || owners[i] != i)
      continue;
    bool isPinned =
        residences[i] == Residence::Host && tensors[i].size() < room;
    room -= isPinned ? tensors[i].size() : 0;
    staged.emplace_back(!isPinned                          ? Unpinned
                        : i < numInputs                    ? Input
                        : function.parameters[i].donor < 0 ? Output
                                                           : Both,
                        i);
  }
  std::ranges::sort(staged);
  std::vector<uint64_t> offsets = {0};
  for (auto [kind, i] : staged)
    offsets.push_back(offsets.back() + tensors[i].size() +
                      -tensors[i].size() % format::bufferAlignment);
  auto findStart = [&](Kind kind) {
    return offsets[std::ranges::lower_bound(staged,
                                            std::pair(kind, size_t{0})) -
                   staged.begin()];
  };
  resultsBegin = findStart(Both);
  inputsEnd = findStart(Output);
  pinnedEnd = findStart(Unpinned);

  QPF_TRY(device.reserve(memory, offsets.back(), "inputs and results"));
  QPF_TRY(device.reservePinned(pinned, pinnedEnd));
  for (size_t k = 0; k < staged.size(); ++k)
    places[staged[k].second] = memory.getData() + offsets[k];
  for (size_t i = 0; i < tensors.size(); ++i)
    places[i] = places[owners[i]];
  return ok();
}

char *Staging::findPinned(size_t number) const {
  uint64_t offset = reinterpret_cast<uintptr_t>(places[number]) -
                    reinterpret_cast<uintptr_t>(memory.getData());
  return residences[number] == Residence::Host && offset < pinnedEnd
             ? pinned.getData() + offset
             : nullptr;
}

Status Staging::copyIn(Handle stream) {
  for (size_t i = 0; i < numInputs; ++i)
    if (char *own = findPinned(i))
      std::memcpy(own, tensors[i].data(), tensors[i].size());
  QPF_TRY(
      device.startCopy(memory.getData(), pinned.getData(), inputsEnd, stream));
  for (size_t i = 0; i < numInputs; ++i)
    if (!findPinned(i))
      QPF_TRY(device.startCopy(places[i], tensors[i].data(), tensors[i].size(),
                               stream));
  return ok();
}

Status Staging::copyOut(Handle stream) {
  for (size_t i = numInputs; i < tensors.size(); ++i)
    if (!findPinned(i))
      QPF_TRY(device.startCopy(const_cast<char *>(tensors[i].data()), places[i],
                               tensors[i].size(), stream));
  return device.startCopy(pinned.getData() + resultsBegin,
                          memory.getData() + resultsBegin,
                          pinnedEnd - resultsBegin, stream);
}

void Staging::deliver() {
  for (size_t i = numInputs; i < tensors.size(); ++i)
    if (char *own = findPinned(i))
      std::memcpy(const_cast<char *>(tensors[i].data()), own,
                  tensors[i].size());
}
