// Dense(2) called twice, Dense(3), and Einsum (4, 2, 3) "bi,imn->bmn", as
// exported from Flax.

// DEFINE: %{raise} = quant-peft-opt %models/small_module/model.mlir \
// DEFINE:   --quant-peft-import-pipeline=weights=%models/small_module/weights.safetensors \
// DEFINE:   --quant-peft-raise
// RUN: %{raise} --quant-peft-quantize=scheme=int4 \
// RUN:   | FileCheck %s --check-prefix=INT --implicit-check-not=quant_peft.quantize
// RUN: %{raise} --quant-peft-simulate=scheme=int4 \
// RUN:   | FileCheck %s --check-prefix=FAKE --implicit-check-not=xi4 --implicit-check-not=simulate_quant

// INT: func.func public @main(%[[X:[^:]*]]: tensor<1x4xf32> {quant_peft.name = "x"})
// INT: %[[B0:.*]] = quant_peft.weight "params/Dense_0/bias" : tensor<2xf32>
// INT: %[[W0:.*]] = quant_peft.weight "params/Dense_0/kernel"
// INT: %[[Q0:.*]], %[[S0:.*]] = quant_peft.quantize <int4> %[[W0]] along [0] {{.*}} -> (tensor<4x2xi4>, tensor<1x2xf32>)
// INT: %[[B1:.*]] = quant_peft.weight "params/Dense_1/bias" : tensor<3xf32>
// INT: %[[W1:.*]] = quant_peft.weight "params/Dense_1/kernel"
// INT: %[[Q1:.*]], %[[S1:.*]] = quant_peft.quantize <int4> %[[W1]] along [0] {{.*}} -> (tensor<4x3xi4>, tensor<1x3xf32>)
// INT: %[[B2:.*]] = quant_peft.weight "params/Einsum_0/bias" : tensor<2x3xf32>
// INT: %[[W2:.*]] = quant_peft.weight "params/Einsum_0/kernel"
// INT: %[[Q2:.*]], %[[S2:.*]] = quant_peft.quantize <int4> %[[W2]] along [0, 1] {{.*}} -> (tensor<4x2x3xi4>, tensor<1x1x3xf32>)
// INT: %[[Y0:.*]] = quant_peft.int_dense <int4> %[[X]], %[[Q0]] scale %[[S0]] bias %[[B0]] at "MyModule/Dense_0"
// INT: %[[Y1:.*]] = quant_peft.int_dense <int4> %[[X]], %[[Q0]] scale %[[S0]] bias %[[B0]] at "MyModule/Dense_0"
// INT: %[[Y2:.*]] = quant_peft.int_dense <int4> %[[X]], %[[Q1]] scale %[[S1]] bias %[[B1]] at "MyModule/Dense_1"
// INT: %[[Y3:.*]] = quant_peft.int_einsum <int4> "ab,bcd->acd" %[[X]], %[[Q2]] scale %[[S2]] bias %[[B2]] at "MyModule/Einsum_0"
// INT: return %[[Y0]], %[[Y1]], %[[Y2]], %[[Y3]]

// FAKE: %[[W0:.*]] = quant_peft.simulate_quant <int4> %{{.*}} along [0] : tensor<4x2xf32>
// FAKE: %[[W1:.*]] = quant_peft.simulate_quant <int4> %{{.*}} along [0] : tensor<4x3xf32>
// FAKE: %[[W2:.*]] = quant_peft.simulate_quant <int4> %{{.*}} along [0, 1] : tensor<4x2x3xf32>
// FAKE: quant_peft.dense %{{.*}}, %[[W0]] bias {{.*}} tensor<2xf32>) -> tensor<1x2xf32>
// FAKE: quant_peft.dense %{{.*}}, %[[W0]] bias {{.*}} tensor<2xf32>) -> tensor<1x2xf32>
// FAKE: quant_peft.dense %{{.*}}, %[[W1]] bias {{.*}} tensor<3xf32>) -> tensor<1x3xf32>
// FAKE: quant_peft.einsum "ab,bcd->acd" %{{.*}}, %[[W2]] bias {{.*}} tensor<2x3xf32>) -> tensor<1x2x3xf32>
