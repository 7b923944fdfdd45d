//===- DeviceCode.cpp - From NVVM to PTX and a cubin ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Target/Cuda/DeviceCode.h"

#include "quant-peft/Target/LLVMCompiler.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"

using namespace mlir;
using namespace mlir::quant_peft;

/// A file of the CUDA Toolkit. Only CUDA_HOME is searched if it is set.
static std::optional<std::string> findInToolkit(StringRef relative) {
  SmallVector<std::string> roots;
  if (std::optional<std::string> home =
          llvm::sys::Process::GetEnv("CUDA_HOME")) {
    roots.push_back(*home);
  } else {
    if (auto ptxas = llvm::sys::findProgramByName("ptxas"))
      roots.emplace_back(
          llvm::sys::path::parent_path(llvm::sys::path::parent_path(*ptxas)));
    roots.append({"/usr/local/cuda", "/usr/lib/cuda"});
  }
  for (const std::string &root : roots)
    if (std::string path = root + "/" + relative.str();
        llvm::sys::fs::exists(path))
      return path;
  return std::nullopt;
}

/// The backend's own remainder is exact only for small quotients.
static void callFmod(llvm::Module &module) {
  for (llvm::Function &function : module) {
    for (llvm::Instruction &remainder :
         llvm::make_early_inc_range(llvm::instructions(function))) {
      if (remainder.getOpcode() != llvm::Instruction::FRem)
        continue;
      llvm::IRBuilder<> b(&remainder);
      llvm::Type *scalar = remainder.getType()->getScalarType();
      llvm::FunctionCallee fmod = module.getOrInsertFunction(
          scalar->isFloatTy() ? "fmodf" : "fmod", scalar, scalar, scalar);
      llvm::Value *lhs = remainder.getOperand(0),
                  *rhs = remainder.getOperand(1), *result = lhs;
      if (auto *vector = dyn_cast<llvm::FixedVectorType>(lhs->getType())) {
        for (uint64_t lane : llvm::seq(vector->getNumElements()))
          result = b.CreateInsertElement(
              result,
              b.CreateCall(fmod, {b.CreateExtractElement(lhs, lane),
                                  b.CreateExtractElement(rhs, lane)}),
              lane);
      } else {
        result = b.CreateCall(fmod, {lhs, rhs});
      }
      remainder.replaceAllUsesWith(result);
      remainder.eraseFromParent();
    }
  }
}

/// Whole warps run our inline PTX together, which MLIR has no way to say.
static void markConvergent(llvm::Module &module) {
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (auto *call = dyn_cast<llvm::CallInst>(&instruction);
          call && call->isInlineAsm())
        call->setConvergent();
}

/// Binds the calls to libm to their equivalents in libdevice.
static LogicalResult linkLibdevice(llvm::Module &module, Location location) {
  callFmod(module);
  SmallVector<std::string> needed;
  for (llvm::Function &function : module) {
    if (function.isDeclaration() && !function.isIntrinsic() &&
        !function.use_empty()) {
      needed.push_back(function.getName().str());
      function.setName("__nv_" + needed.back());
    }
  }
  if (needed.empty())
    return success();

  std::optional<std::string> path =
      findInToolkit("nvvm/libdevice/libdevice.10.bc");
  if (!path)
    return emitError(location)
           << "the model calls " << needed
           << ", for which a GPU needs libdevice; install the CUDA Toolkit, or "
              "set CUDA_HOME to its folder";
  llvm::SMDiagnostic problem;
  std::unique_ptr<llvm::Module> library =
      llvm::getLazyIRFileModule(*path, problem, module.getContext());
  if (library) {
    library->setTargetTriple(module.getTargetTriple());
    library->setDataLayout(module.getDataLayout());
  }
  if (!library || llvm::Linker::linkModules(module, std::move(library),
                                            llvm::Linker::LinkOnlyNeeded))
    return emitError(location)
           << "cannot link '" << *path << "': " << problem.getMessage();
  for (llvm::Function &function : module) {
    if (function.isDeclaration() ||
        function.getCallingConv() == llvm::CallingConv::PTX_Kernel)
      continue;
    function.setLinkage(llvm::GlobalValue::InternalLinkage);
    function.removeFnAttr(llvm::Attribute::NoInline);
    function.addFnAttr(llvm::Attribute::AlwaysInline);
  }
  return success();
}

/// A store of a register's low bits should truncate. If they come straight from
/// float arithmetic, ptxas 13.0 converts the float's value instead. A move in
/// between makes it see only bits, and costs nothing.
static std::string guardNarrowStores(StringRef ptx) {
  std::string guarded;
  for (StringRef line : llvm::split(ptx, '\n')) {
    auto [opcode, operands] = llvm::getToken(line);
    int stored = 0;
    if (opcode.starts_with("st.") &&
        !opcode.rsplit('.').second.drop_front().getAsInteger(10, stored)) {
      SmallVector<StringRef> values;
      llvm::SplitString(operands.split(']').second, values, " ,{};");
      for (StringRef value : values) {
        int width = llvm::StringSwitch<int>(value.rtrim("0123456789"))
                        .Case("%rs", 16)
                        .Case("%r", 32)
                        .Case("%rd", 64)
                        .Default(0);
        if (width > stored)
          guarded += llvm::formatv("\tmov.b{0} \t{1}, {1};\n", width, value);
      }
    }
    guarded.append(line).push_back('\n');
  }
  return guarded;
}

FailureOr<std::string> quant_peft::buildPtx(ModuleOp generated,
                                            const CudaChip &chip) {
  static const llvm::Triple triple = [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();

    return llvm::Triple("nvptx64-nvidia-cuda");
  }();
  std::string unused;
  std::unique_ptr<llvm::TargetMachine> machine(
      llvm::TargetRegistry::lookupTarget(triple, unused)
          ->createTargetMachine(triple, chip.getInstructionSet(),
                                chip.ptxVersion, llvm::TargetOptions(),
                                std::nullopt));

  OwningOpRef<ModuleOp> device =
      generated.lookupSymbol<ModuleOp>(deviceModuleName);
  device.get()->remove();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> translated =
      translateModuleToLLVMIR(*device, context);
  if (!translated)
    return failure();
  translated->setTargetTriple(triple);
  translated->setDataLayout(machine->createDataLayout());
  markConvergent(*translated);
  if (failed(
          linkLibdevice(*translated, UnknownLoc::get(generated.getContext()))))
    return failure();
  return guardNarrowStores(
      runLLVM(*translated, *machine, llvm::CodeGenFileType::AssemblyFile));
}

/// Returns the cubin, or else what went wrong.
static llvm::Expected<std::string> assemble(StringRef ptxas, StringRef ptx,
                                            const CudaChip &chip) {
  std::array<SmallString<128>, 3> paths;
  std::array<llvm::FileRemover, 3> removers;
  auto &[source, cubin, log] = paths;
  for (auto [path, remover] : llvm::zip(paths, removers)) {
    if (std::error_code error =
            llvm::sys::fs::createTemporaryFile("quant-peft", "", path))
      return llvm::errorCodeToError(error);
    remover.setFile(path);
  }
  if (llvm::Error error = llvm::writeToOutput(source, [&](raw_ostream &stream) {
        stream << ptx;
        return llvm::Error::success();
      }))
    return error;

  std::string problem;
  int status = llvm::sys::ExecuteAndWait(
      ptxas, {ptxas, "-arch", chip.getName(), source, "-o", cubin},
      std::nullopt, {StringRef(), log.str(), log.str()}, 0, 0, &problem);
  auto output = llvm::MemoryBuffer::getFile(status ? log : cubin);
  if (!output)
    return llvm::errorCodeToError(output.getError());
  if (status)
    return llvm::createStringError(problem + (*output)->getBuffer().trim());
  return (*output)->getBuffer().str();
}

LogicalResult quant_peft::embedDeviceCode(ModuleOp generated, StringRef ptx,
                                          const CudaChip &chip) {
  OpBuilder builder = OpBuilder::atBlockEnd(generated.getBody());
  auto embed = [&](StringRef name, StringRef bytes) {
    LLVM::GlobalOp::create(
        builder, generated.getLoc(),
        LLVM::LLVMArrayType::get(builder.getI8Type(), bytes.size()),
        /*isConstant=*/true, LLVM::Linkage::External, name,
        builder.getStringAttr(bytes), qpf::format::bufferAlignment);
  };
  embed(qpf::format::ptxSymbol, ptx.str() + '\0');
  std::optional<std::string> ptxas = findInToolkit("bin/ptxas");
  if (!ptxas)
    return success();
  llvm::Expected<std::string> cubin = assemble(*ptxas, ptx, chip);
  if (!cubin)
    return emitError(UnknownLoc::get(generated.getContext()))
           << "'" << *ptxas
           << "' failed; CUDA_HOME can name another toolkit, of version 12.1 "
              "or later: "
           << toString(cubin.takeError());
  embed(qpf::format::cubinSymbol, *cubin);
  return success();
}
