//===- LayerInterface.td - Common view of layers -----------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_LAYERINTERFACE_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_LAYERINTERFACE_TD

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
    InterfaceMethod<"", "Contraction", "getContraction">,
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

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_LAYERINTERFACE_TD
