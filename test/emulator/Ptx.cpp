//===- Ptx.cpp - Reads the PTX that LLVM writes ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Ptx.h"

#include <algorithm>
#include <cstring>

using namespace emulator;

bool Statement::has(std::string_view word) const {
  return std::ranges::find(words, word) != words.end();
}

namespace {
class Parser {
public:
  Parser(std::string_view text, uint64_t (*place)(const std::vector<uint8_t> &))
      : rest(text), place(place) {
    advance();
  }
  Program run();

private:
  void advance();
  std::string_view take() {
    std::string_view taken = token;
    advance();
    return taken;
  }
  bool accept(std::string_view expected) {
    return token == expected && !take().empty();
  }
  uint64_t takeNumber();
  void declareVariable(Kernel *kernel);
  Operand takeOperand(Kernel &kernel);
  Statement takeStatement(Kernel &kernel, std::string_view first);
  Kernel takeKernel();

  std::string_view rest, token;
  uint64_t (*place)(const std::vector<uint8_t> &);
  std::map<std::string_view, uint64_t> symbols;
  std::map<std::string_view, uint32_t> registers;
};
} // namespace

void Parser::advance() {
  auto skipTo = [&](size_t position) {
    rest.remove_prefix(std::min(position, rest.size()));
  };
  for (skipTo(rest.find_first_not_of(" \t\r\n")); rest.starts_with("//");
       skipTo(rest.find_first_not_of(" \t\r\n")))
    skipTo(rest.find('\n'));
  size_t length = 0;
  while (length < rest.size()) {
    if (rest.substr(length).starts_with("::"))
      length += 2;
    else if (std::isalnum(rest[length]) || std::strchr("._$%", rest[length]))
      ++length;
    else
      break;
  }
  if (rest.empty() && token.empty() && token.data())
    throw Fault("the PTX ends too early");
  token = rest.substr(0, std::max<size_t>(length, 1));
  skipTo(token.size());
}

uint64_t Parser::takeNumber() {
  if (accept("-"))
    return -takeNumber();
  std::string digits(take());
  bool isFloat = digits.size() > 2 && std::strchr("fFdD", digits[1]);
  return isFloat ? std::stoull(digits.substr(2), nullptr, 16)
                 : std::stoull(digits, nullptr, 0);
}

/// After its space. Local memory belongs to `kernel`.
void Parser::declareVariable(Kernel *kernel) {
  size_t elementBytes = 1, count = 1;
  while (token.starts_with('.')) {
    if (accept(".align"))
      takeNumber();
    else
      elementBytes = std::stoul(std::string(take().substr(2))) / 8;
  }
  std::string_view name = take();
  bool isArray = accept("["), isDynamic = accept("]");
  if (isArray && !isDynamic) {
    count = takeNumber();
    take();
  }
  std::vector<uint8_t> bytes;
  for (accept("="), accept("{"); token != "}" && token != ";"; accept(","))
    for (uint64_t value = takeNumber(), byte = 0; byte < elementBytes; ++byte)
      bytes.push_back(value >> byte * 8);
  bytes.resize(count * elementBytes);
  symbols[name] = isDynamic ? sharedBase
                  : kernel  ? kernel->localBytes
                            : place(bytes);
  if (kernel)
    kernel->localBytes += bytes.size();
  while (take() != ";") {
  }
}

Operand Parser::takeOperand(Kernel &kernel) {
  Operand operand;
  do {
    if (token == "-" || std::isdigit(token.front())) {
      operand.offset += takeNumber();
    } else if (auto symbol = symbols.find(token); symbol != symbols.end()) {
      operand.offset += symbol->second;
      take();
    } else {
      auto [entry, isNew] = registers.try_emplace(take(), kernel.numRegisters);
      if (isNew && entry->first.find('.') != std::string_view::npos)
        throw Fault("unknown register " + std::string(entry->first));
      kernel.numRegisters += isNew;
      operand.reg = entry->second;
    }
  } while (accept("+"));
  return operand;
}

Statement Parser::takeStatement(Kernel &kernel, std::string_view first) {
  Statement statement;
  const auto *start = first.begin();
  if (first == "@") {
    statement.guardIsNegated = accept("!");
    statement.guard = takeOperand(kernel);
    first = take();
  }
  for (size_t begin = 0, end; begin < first.size(); begin = end + 1) {
    end = std::min(first.find('.', begin), first.size());
    statement.words.emplace_back(first.substr(begin, end - begin));
  }
  for (; token != ";"; accept(",")) {
    std::vector<Operand> &group = statement.operands.emplace_back();
    int depth = 0;
    do {
      depth += accept("{") || accept("[");
      group.push_back(takeOperand(kernel));
      while (depth > 0 && (accept("}") || accept("]")))
        --depth;
    } while (accept(depth > 0 ? "," : "|"));
  }
  statement.text.assign(start, take().begin());
  return statement;
}

Kernel Parser::takeKernel() {
  Kernel kernel;
  kernel.name = take();
  registers = {{"%tid.x", ThreadRegister},
               {"%ctaid.x", BlockRegister},
               {"_", SinkRegister}};

  while (!accept("{")) {
    std::string_view word = take();
    if (word.starts_with(kernel.name + "_param_")) {
      // A word, or an array that is aligned to its size.
      size_t size = accept("[") ? takeNumber() : sizeof(uint64_t);
      symbols[word] = (kernel.countParameterBytes() + size - 1) / size * size;
      kernel.parameters.emplace_back(symbols[word], size);
    } else if (word == ".maxntid") {
      kernel.maxThreads = takeNumber();
    } else if (word == ".reqnctapercluster") {
      kernel.clusterSize = takeNumber();
    }
  }

  // Until all labels are known, they pass for registers.
  std::map<uint32_t, size_t> labels;
  for (int depth = 1; depth > 0;) {
    std::string_view first = take();
    if (first == "{" || first == "}") {
      depth += first == "{" ? 1 : -1;
    } else if (first == ".local") {
      declareVariable(&kernel);
    } else if (first == ".branchtargets") {
      kernel.statements.push_back(takeStatement(kernel, first.substr(1)));
    } else if (first.starts_with('.')) {
      while (take() != ";") {
      }
    } else if (accept(":")) {
      auto [entry, isNew] = registers.try_emplace(first, kernel.numRegisters);
      kernel.numRegisters += isNew;
      labels[entry->second] = kernel.statements.size();
    } else {
      kernel.statements.push_back(takeStatement(kernel, first));
    }
  }
  for (Statement &statement : kernel.statements)
    for (std::vector<Operand> &group : statement.operands)
      if (auto label = labels.find(group[0].reg); label != labels.end())
        group[0] = {ZeroRegister, label->second};
  return kernel;
}

Program Parser::run() {
  Program program;
  while (!token.empty()) {
    std::string_view directive = take();
    if (directive == ".target") {
      program.target = take();
    } else if (directive == ".global" || directive == ".shared" ||
               directive == ".const") {
      declareVariable(nullptr);
    } else if (directive == ".entry") {
      Kernel kernel = takeKernel();
      program.kernels[kernel.name] = kernel;
    } else if (directive == ".func") {
      throw Fault("calls are not emulated");
    }
  }
  return program;
}

Program emulator::parse(std::string_view ptx,
                        uint64_t (*place)(const std::vector<uint8_t> &)) {
  return Parser(ptx, place).run();
}
