//===- File.cpp - Mapped input and atomic output --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Support/File.h"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

using namespace qpf;

Result<MappedFile> MappedFile::open(const std::string &path) {
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0)
    return fail("cannot open '", path, "': ", std::strerror(errno));
  struct stat status = {};
  bool isRegular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  auto size = static_cast<size_t>(status.st_size);
  void *address = nullptr;
  if (isRegular && size)
    address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  int error = errno;
  close(descriptor);
  if (!isRegular)
    return fail("cannot open '", path, "': not a regular file");
  if (address == MAP_FAILED)
    return fail("cannot map '", path, "': ", std::strerror(error));
  return MappedFile(static_cast<char *>(address), size);
}

void MappedFile::Unmap::operator()(char *address) const {
  munmap(address, size);
}

void MappedFile::evict(Bytes range) {
  size_t skew = reinterpret_cast<uintptr_t>(range.data()) % getpagesize();
  madvise(const_cast<char *>(range.data() - skew), range.size() + skew,
          MADV_DONTNEED);
}

OutputFile::OutputFile(std::string destination) : path(std::move(destination)) {
  static std::atomic<unsigned> serial;
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    temporaryPath = path + "." + std::to_string(getpid()) + "-" +
                    std::to_string(serial++) + ".tmp";
    descriptor = open(temporaryPath.c_str(),
                      O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  }
  if (descriptor < 0)
    error = errno;
}

OutputFile::~OutputFile() {
  if (descriptor >= 0)
    close(descriptor);
  if (!temporaryPath.empty())
    unlink(temporaryPath.c_str());
}

Status OutputFile::getStatus() const {
  if (error)
    return fail("cannot write '", path, "': ", std::strerror(error));
  return ok();
}

void OutputFile::append(Bytes bytes) {
  size += bytes.size();
  while (!error && !bytes.empty()) {
    ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0)
      bytes = bytes.subspan(written);
    else if (errno != EINTR)
      error = errno;
  }
}

void OutputFile::overwrite(uint64_t offset, Bytes bytes) {
  errno = ENOSPC; // For a short write, which sets none.
  if (!error && pwrite(descriptor, bytes.data(), bytes.size(),
                       static_cast<off_t>(offset)) != std::ssize(bytes))
    error = errno;
}

Status OutputFile::commit() {
  if (!error && close(std::exchange(descriptor, -1)))
    error = errno;
  if (!error && !temporaryPath.empty() &&
      std::rename(temporaryPath.c_str(), path.c_str()))
    error = errno;
  return getStatus();
}
