//===- LocalMemory.cpp - The memory of a tiled kernel's cores -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "LocalMemory.h"

#include <cerrno>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

using namespace qpf;
using namespace qpf::runtime;

LocalMemory::~LocalMemory() {
  if (mapping)
    munmap(mapping, mappedSize);
}

Status LocalMemory::allocate(int64_t cores, uint64_t size) {
  auto refuse = [&](int error) {
    return fail("cannot allocate ", size, " bytes of local memory for each of ",
                cores, " threads: ", std::strerror(error));
  };
  if (size == 0)
    return ok();
  if (size > UINT32_MAX)
    return refuse(ENOMEM);
  size_t page = sysconf(_SC_PAGESIZE), usable = size + -size % page;
  mappedSize = cores * (page + usable) + page;
  void *mapped =
      mmap(nullptr, mappedSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    return refuse(errno);
  mapping = mapped;
  for (int64_t core = 0; core < cores; ++core) {
    starts.push_back(static_cast<char *>(mapping) + core * (page + usable) +
                     page);
    if (mprotect(starts.back(), usable, PROT_READ | PROT_WRITE))
      return refuse(errno);
  }
  return ok();
}
