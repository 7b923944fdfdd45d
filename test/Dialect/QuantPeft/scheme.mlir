// RUN: quant-peft-opt %s | quant-peft-opt | FileCheck %s

// CHECK-LABEL: @spellings
// CHECK-SAME: a = #quant_peft.scheme<int4>
// CHECK-SAME: b = #quant_peft.scheme<int8>
// CHECK-SAME: c = #quant_peft.scheme<q4_0>
// CHECK-SAME: d = #quant_peft.scheme<int4:channel>
// CHECK-SAME: e = #quant_peft.scheme<int8:group=128>
// CHECK-SAME: f = #quant_peft.scheme<int4:scale=bf16>
// CHECK-SAME: g = #quant_peft.scheme<int8:channel:scale=f16>
func.func private @spellings() attributes {
  a = #quant_peft.scheme<int4>,
  b = #quant_peft.scheme<int8>,
  c = #quant_peft.scheme<q4_0>,
  d = #quant_peft.scheme<int4:channel>,
  e = #quant_peft.scheme<int8:group=128>,
  f = #quant_peft.scheme<int4:scale=bf16>,
  g = #quant_peft.scheme<int8:channel:scale=f16>}

// Case, the order of options and a stated default make no other scheme.
// CHECK-LABEL: @synonyms
// CHECK-SAME: a = #quant_peft.scheme<q4_0>
// CHECK-SAME: b = #quant_peft.scheme<int4:group=7:scale=f16>
// CHECK-SAME: c = #quant_peft.scheme<int8>
func.func private @synonyms() attributes {
  a = #quant_peft.scheme<Q4_0>,
  b = #quant_peft.scheme<int4 : scale = f16 : group = 7>,
  c = #quant_peft.scheme<int8:scale=f32>}

// CHECK-LABEL: @steps_and_offsets
// CHECK-SAME: a = #quant_peft.scheme<int4:group=128:asym:scale=f16>
// CHECK-SAME: b = #quant_peft.scheme<int8:asym:scale=bf16>
// CHECK-SAME: c = #quant_peft.scheme<int4:channel:step=f32>
// CHECK-SAME: d = #quant_peft.scheme<nf4>
// CHECK-SAME: e = #quant_peft.scheme<nf4:group=32:scale=f16>
// CHECK-SAME: f = #quant_peft.scheme<q4_1>
// CHECK-SAME: g = #quant_peft.scheme<q8_0>
func.func private @steps_and_offsets() attributes {
  a = #quant_peft.scheme<int4:asym:scale=f16:group=128>,
  b = #quant_peft.scheme<int8:step=bf16:asym>,
  c = #quant_peft.scheme<int4:step=f32:channel>,
  d = #quant_peft.scheme<nf4:group=64>,
  e = #quant_peft.scheme<nf4:step=f16:group=32>,
  f = #quant_peft.scheme<q4_1>,
  g = #quant_peft.scheme<q8_0>}
