// Each stage reads the text that the one before it printed.

// RUN: quant-peft-opt %models/mlp/model.mlir --mlir-print-debuginfo -o %t.import \
// RUN:   --quant-peft-import-pipeline=weights=%models/mlp/weights.safetensors
// RUN: FileCheck %s --input-file=%t.import --check-prefix=IMPORT --implicit-check-not=stablehlo.
// IMPORT: func.func public @main(%{{[^,]*}}: tensor<4x64xf32> {quant_peft.name = "x"}
// IMPORT-COUNT-6: quant_peft.weight "params/Dense_
// IMPORT-NOT: func.func

// RUN: quant-peft-opt %t.import --quant-peft-raise-pipeline -o %t.raise
// RUN: FileCheck %s --input-file=%t.raise --check-prefix=RAISE
// RAISE: quant_peft.dense {{.*}} bias {{.*}}/Dense_0"
// RAISE: quant_peft.dense {{.*}} bias {{.*}}/Dense_1"
// RAISE: quant_peft.dense {{.*}} bias {{.*}}/Dense_2"

// RUN: quant-peft-opt %t.raise --quant-peft-rewrite-pipeline="scheme=int4 simulate" | FileCheck %s --check-prefix=FAKE
// FAKE-COUNT-3: quant_peft.simulate_quant <int4>
// FAKE-COUNT-3: quant_peft.dense

// RUN: quant-peft-opt %t.raise --quant-peft-rewrite-pipeline="scheme=q4_0 rules=Dense_2=none int8-activations" -o %t.rewrite
// RUN: FileCheck %s --input-file=%t.rewrite --check-prefix=REWRITE
// REWRITE-COUNT-2: quant_peft.int_dense <q4_0> {{.*}} int8_activations
// REWRITE: quant_peft.dense

// Bias and ReLU fuse, and a few rows of floats need no packing.
// RUN: quant-peft-opt %t.rewrite --quant-peft-plan-pipeline -o %t.plan
// RUN: FileCheck %s --input-file=%t.plan --check-prefix=PLAN --implicit-check-not=exec.launch --implicit-check-not=exec.copy
// PLAN-COUNT-3: exec.pack
// PLAN: exec.entry @main
// PLAN-COUNT-4: exec.launch

// RUN: quant-peft-opt %t.rewrite --quant-peft-plan-pipeline=plain \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=exec.pack --implicit-check-not=exec.matmul
// PLAIN: exec.entry @main

// RUN: quant-peft-opt %t.plan --quant-peft-generate-pipeline | mlir-translate --mlir-to-llvmir \
// RUN:   | FileCheck %s --check-prefix=GENERATE
// GENERATE: define i64 @qpf.sizes.0
// GENERATE: define void @qpf.run.0
