//===- SharedObject.cpp - Machine code loaded from memory -----------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SharedObject.h"

#include <cerrno>
#include <cstring>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

using namespace qpf;
using namespace qpf::runtime;

Status SharedObject::load(Bytes image) {
  descriptor = memfd_create("qpf", MFD_CLOEXEC);
  if (descriptor < 0 ||
      write(descriptor, image.data(), image.size()) != std::ssize(image))
    return fail("cannot stage its code: ", std::strerror(errno));
  std::string path = "/proc/self/fd/" + std::to_string(descriptor);
  handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle)
    return fail("cannot load its code: ", dlerror());
  return ok();
}

SharedObject::~SharedObject() {
  if (handle)
    dlclose(handle);
  if (descriptor >= 0)
    close(descriptor);
}

void *SharedObject::find(const std::string &symbol) const {
  return dlsym(handle, symbol.c_str());
}
