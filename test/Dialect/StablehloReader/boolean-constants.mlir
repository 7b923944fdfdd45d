// Newer MLIR writes a byte for each boolean, where MLIR 22 expects a bit.

// RUN: quant-peft-opt %s | FileCheck %s

func.func @constants() {
  // CHECK: dense<{{\[}}[true, false, false, true, true], [false, false, false, false, true]]>
  %bytes = stablehlo.constant dense<"0x01000001010000000001"> : tensor<2x5xi1>
  // CHECK: dense<{{\[}}[true, false, false, true, true], [false, false, false, false, true]]>
  %bits = stablehlo.constant dense<"0x1902"> : tensor<2x5xi1>
  // CHECK: dense<[false, true]>
  %all_ones = "stablehlo.constant"() {value = dense<"0x00FF"> : tensor<2xi1>} : () -> tensor<2xi1>
  // CHECK: dense<[1, 0, 2]> : tensor<3xi8>
  %no_booleans = stablehlo.constant dense<"0x010002"> : tensor<3xi8>
  return
}
