// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=int4 | FileCheck %s --check-prefix=INT4
// INT4: along [0] {{.*}} -> (tensor<40x2xi4>, tensor<1x2xf32>)
// INT4: along [1] {{.*}} -> (tensor<2x40xi4>, tensor<2x1xf32>)
// INT4: along [0, 1] {{.*}} -> (tensor<40x2x3xi4>, tensor<1x1x3xf32>)
// INT4: along [0, 1] {{.*}} -> (tensor<5x8x2xi4>, tensor<1x1x2xf32>)

// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=int8:channel:scale=bf16 | FileCheck %s --check-prefix=CHANNEL
// CHANNEL: along [0] {{.*}} -> (tensor<40x2xi8>, tensor<1x2xbf16>)
// CHANNEL: along [1] {{.*}} -> (tensor<2x40xi8>, tensor<2x1xbf16>)
// CHANNEL: along [0] {{.*}} -> (tensor<40x2x3xi8>, tensor<1x2x3xbf16>)
// CHANNEL: along [0, 1] {{.*}} -> (tensor<5x8x2xi8>, tensor<1x1x2xbf16>)

// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=int4:group=16 | FileCheck %s --check-prefix=GROUP
// GROUP: along [0] {{.*}} tensor<3x2xf32>)
// GROUP: along [1] {{.*}} tensor<2x3xf32>)
// GROUP: along [0] {{.*}} tensor<3x2x3xf32>)
// GROUP: along [0, 1] {{.*}} tensor<1x3x2xf32>)

// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=q4_0 | FileCheck %s --check-prefix=GGML
// GGML: along [0] {{.*}} tensor<2x2xf16>)
// GGML: along [1] {{.*}} tensor<2x2xf16>)
// GGML: along [0] {{.*}} tensor<2x2x3xf16>)
// GGML: along [0, 1] {{.*}} tensor<1x2x2xf16>)

// RUN: quant-peft-opt %s --quant-peft-simulate=scheme=int4:channel | FileCheck %s --check-prefix=FAKE
// FAKE: simulate_quant <int4:channel> %{{.*}} along [0] : tensor<40x2xf32>
// FAKE: simulate_quant <int4:channel> %{{.*}} along [1] : tensor<2x40xf32>
// FAKE: simulate_quant <int4:channel> %{{.*}} along [0] : tensor<40x2x3xf32>
// FAKE: simulate_quant <int4:channel> %{{.*}} along [0, 1] : tensor<5x8x2xf32>

// Blocks of 32 activations cannot straddle groups of 16.
// RUN: quant-peft-opt %s --quant-peft-quantize="scheme=q4_0 rules=in_out=int4:group=16 int8-activations" \
// RUN:   | FileCheck %s --check-prefix=ACTIVATIONS
// ACTIVATIONS: int_dense <int4:group=16> {{.*}} scale %{{[^ ]*}} :
// ACTIVATIONS-COUNT-3: int_einsum <q4_0> {{.*}} int8_activations

func.func @main(%x: tensor<40xf32>, %heads: tensor<5x8xf32>) -> (tensor<2xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2xf32>) {
  %w0 = quant_peft.weight "in_out" : tensor<40x2xf32>
  %w1 = quant_peft.weight "out_in" : tensor<2x40xf32>
  %w2 = quant_peft.weight "two_outputs" : tensor<40x2x3xf32>
  %w3 = quant_peft.weight "two_inputs" : tensor<5x8x2xf32>
  %0 = quant_peft.dense %x, %w0 : (tensor<40xf32>, tensor<40x2xf32>) -> tensor<2xf32>
  %1 = quant_peft.einsum "i,oi->o" %x, %w1 : (tensor<40xf32>, tensor<2x40xf32>) -> tensor<2xf32>
  %2 = quant_peft.einsum "i,imn->mn" %x, %w2 : (tensor<40xf32>, tensor<40x2x3xf32>) -> tensor<2x3xf32>
  %3 = quant_peft.einsum "nh,nhd->d" %heads, %w3 : (tensor<5x8xf32>, tensor<5x8x2xf32>) -> tensor<2xf32>
  return %0, %1, %2, %3 : tensor<2xf32>, tensor<2xf32>, tensor<2x3xf32>, tensor<2xf32>
}
