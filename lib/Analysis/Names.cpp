//===- Names.cpp - Names in JAX's locations -------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/Names.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/SymbolTable.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/Regex.h"

using namespace mlir;

/// Consumes what follows a backslash in the output of Python's `repr`.
static std::string consumeEscape(StringRef &text) {
  char kind = text.front();
  text = text.drop_front();
  size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  unsigned codePoint = 0;
  std::array<char, UNI_MAX_UTF8_BYTES_PER_CODE_POINT> bytes = {};
  char *end = bytes.data();
  if (digits && !text.take_front(digits).getAsInteger(16, codePoint) &&
      llvm::ConvertCodePointToUTF8(codePoint, end)) {
    text = text.substr(digits);
    return {bytes.data(), end};
  }
  return {kind == 'n' ? '\n' : kind == 'r' ? '\r' : kind == 't' ? '\t' : kind};
}

/// Consumes the rest of a Python string literal that began with `quote`.
static std::string consumeQuoted(StringRef &text, char quote) {
  std::string content;
  while (!text.empty() && text.front() != quote) {
    char next = text.front();
    text = text.drop_front();
    content +=
        next == '\\' && !text.empty() ? consumeEscape(text) : std::string{next};
  }
  return content;
}

std::string quant_peft::joinTreePath(StringRef path) {
  SmallVector<std::string> components;
  while (!path.empty()) {
    if (path.consume_front("[")) {
      if (path.consume_front("'"))
        components.push_back(consumeQuoted(path, '\''));
      else if (path.consume_front("\""))
        components.push_back(consumeQuoted(path, '"'));
      else
        components.push_back(path.split(']').first.str());
      path = path.split(']').second;
    } else {
      path.consume_front(".");
      components.push_back(path.substr(0, path.find_first_of(".[")).str());
      path = path.drop_front(components.back().size());
    }
  }
  return llvm::join(components, "/");
}

static void appendScopes(StringRef nameStack,
                         SmallVectorImpl<StringRef> &scopes) {
  SmallVector<StringRef> components;
  nameStack.split('[').first.split(components, '/');
  // The last component is the primitive.
  for (StringRef scope : llvm::drop_end(components)) {
    if (scope.contains("jit("))
      continue;
    // Transformations wrap a module's name, as in `transpose(jvp(Model))`.
    scope = scope.substr(scope.rfind('(') + 1).rtrim(')');
    bool isPrivateMethod = scope.contains("._");
    if (!scope.empty() && !scope.contains("->") && !isPrivateMethod)
      scopes.push_back(scope);
  }
}

static void appendScopes(Location location,
                         SmallVectorImpl<StringRef> &scopes) {
  if (auto inlined = dyn_cast<CallSiteLoc>(location)) {
    appendScopes(inlined.getCaller(), scopes);
    appendScopes(inlined.getCallee(), scopes);
  } else if (auto fused = dyn_cast<FusedLoc>(location);
             fused && !fused.getLocations().empty()) {
    appendScopes(fused.getLocations().front(), scopes);
  } else if (auto named = dyn_cast<NameLoc>(location)) {
    // A name such as "dot_general:" only labels the one inside it.
    if (named.getName().getValue().ends_with(":"))
      appendScopes(named.getChildLoc(), scopes);
    else
      appendScopes(named.getName().getValue(), scopes);
  }
}

std::string quant_peft::getModulePath(Location location) {
  SmallVector<StringRef> scopes;
  appendScopes(location, scopes);
  return llvm::join(scopes, "/");
}

static constexpr StringLiteral layersTag = "layers";

Location quant_peft::joinLayers(ArrayRef<Location> layers) {
  MLIRContext *context = layers.front().getContext();
  return llvm::all_equal(layers)
             ? layers.front()
             : FusedLoc::get(context, layers,
                             StringAttr::get(context, layersTag));
}

std::string quant_peft::nameLayers(ArrayRef<Location> locations) {
  SmallVector<std::string> paths;
  auto add = [&](Location layer) {
    if (std::string path = getModulePath(layer);
        !llvm::is_contained(paths, path))
      paths.push_back(std::move(path));
  };
  for (Location location : locations) {
    auto joined = dyn_cast<FusedLocWith<StringAttr>>(location);
    if (joined && joined.getMetadata() == layersTag)
      llvm::for_each(joined.getLocations(), add);
    else
      add(location);
  }
  StringRef first = paths.front(),
            folder = first.take_front(first.rfind('/') + 1);
  std::string name = paths.front();
  for (StringRef path : llvm::drop_begin(paths)) {
    path.consume_front(folder);
    name += ("+" + path).str();
  }
  return name;
}

DenseSet<Operation *> quant_peft::findCalledComputations(Operation *module) {
  SymbolTable symbols(module);
  DenseSet<Operation *> functions;
  module->walk([&](Operation *op) {
    if (auto called = op->getAttrOfType<ArrayAttr>("called_computations"))
      for (Attribute name : called)
        if (auto symbol = dyn_cast<FlatSymbolRefAttr>(name))
          functions.insert(symbols.lookup(symbol.getAttr()));
  });
  return functions;
}

bool quant_peft::namesLoraFactor(StringRef name) {
  static const llvm::Regex factor(
      "(^|[^a-z])(lora|vera)[_./]?((embedding|kernel|linear|weight)[_./])?"
      "(a|b|down|up)(_(kernel|w|weight))?([./]|$)",
      llvm::Regex::IgnoreCase);
  return factor.match(name);
}
