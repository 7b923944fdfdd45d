//===- QuantPeftInterfaces.td - Layers and samplers --------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTINTERFACES_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTINTERFACES_TD

include "mlir/IR/OpBase.td"

def QuantPeft_LayerOpInterface : OpInterface<"LayerOpInterface"> {
  let cppNamespace = "::mlir::quant_peft";
  let description = [{
    A contraction of an input with a kernel of floats or codes, plus a bias.
  }];
  let methods = [
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getInput">,
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getKernel">,
    InterfaceMethod<"Null if there is none.", "TypedValue<RankedTensorType>",
                    "getBias">,
    InterfaceMethod<[{
        With experts, it is that of rows which are sorted by them: input and
        result then count as `[expert, row, feature]`.
      }], "Contraction", "getContraction">,
    InterfaceMethod<"What each row picks from the kernel's first axis, or null.",
                    "TypedValue<RankedTensorType>", "getExperts", (ins), "", "return {};">,
  ];
}

def QuantPeft_IntLayerOpInterface
    : OpInterface<"IntLayerOpInterface", [QuantPeft_LayerOpInterface]> {
  let cppNamespace = "::mlir::quant_peft";
  let description = "A layer whose kernel holds codes.";
  let methods = [
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getScale">,
    InterfaceMethod<"", "SchemeAttr", "getScheme">,
    InterfaceMethod<"", "bool", "getInt8Activations">,
    InterfaceMethod<"", "void", "setInt8Activations", (ins "bool":$enable)>,
  ];
}

def QuantPeft_AttentionOpInterface : OpInterface<"AttentionOpInterface"> {
  let cppNamespace = "::mlir::quant_peft";
  let description = "An op that computes the scores of `quant_peft.attention`.";
  let methods = [
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getQuery">,
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getKey">,
    InterfaceMethod<"", "TypedValue<RankedTensorType>", "getValue">,
    InterfaceMethod<"Null if there is none.", "TypedValue<RankedTensorType>", "getMask">,
    InterfaceMethod<"Null if there is none.", "TypedValue<RankedTensorType>", "getBias">,
    InterfaceMethod<"", "APFloat", "getScale">,
    InterfaceMethod<"", "std::optional<APFloat>", "getSoftCap">,
    InterfaceMethod<"", "std::optional<APFloat>", "getHiddenScore">,
  ];
}

def QuantPeft_SamplerOpInterface : OpInterface<"SamplerOpInterface"> {
  let cppNamespace = "::mlir::quant_peft";
  let description = "An op whose one result is drawn from a distribution.";
  let methods = [
    InterfaceMethod<"What is drawn", "Distribution", "getDistribution">,
    InterfaceMethod<"The bounds or the probability", "OperandRange", "getParameters">,
    InterfaceMethod<"The dynamic extents of the sample", "OperandRange", "getSizes">,
    InterfaceMethod<"Null for a stateful sampler", "Value", "getKeyOrNull">
  ];
  let extraClassDeclaration = [{
    /// Checks that keys of this type can give the result.
    LogicalResult verifyGenerator(KeyType key);
    LogicalResult verifySample();
  }];
  let verifyWithRegions = 1;
  let verify = "return ::llvm::cast<SamplerOpInterface>($_op).verifySample();";
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTINTERFACES_TD
