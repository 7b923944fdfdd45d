// DEFINE: %{compile} = not quant-peft-compile %s --target=tiled -o %t.qpf
// RUN: %{compile} --block=2,8,128 2>&1 | FileCheck %s -DTEXT='block [2, 8, 128] has rank 3, but tile [8, 128] has rank 2'
// RUN: %{compile} --block=12,128 2>&1 | FileCheck %s -DTEXT='tile [8, 128] does not divide block [12, 128] on axis 0'
// RUN: %{compile} --block=8,128 2>&1 | FileCheck %s -DTEXT='tile [16, 128] does not divide block [8, 128] on axis 0'
// RUN: %{compile} --tile=0,128 2>&1 | FileCheck %s -DTEXT='tile [0, 128] needs extents from 1 to 2^30'
// RUN: %{compile} --local-memory=0 2>&1 | FileCheck %s -DTEXT='local memory and scratch need from 1 to 2^30 bytes'
// RUN: %{compile} --local-memory=6000 2>&1 | FileCheck %s -DTEXT='this kernel needs 6656 bytes of local memory for its smallest block, [8, 128], but has 6000'
// RUN: %{compile} --alignment=48 2>&1 | FileCheck %s -DTEXT='the alignment must be a power of two up to 4096, but is 48'
// RUN: %{compile} --grid-order=1,1 2>&1 | FileCheck %s -DTEXT='the grid order [1, 1] must name each axis from 0 once'
// RUN: %{compile} --scratch=511 2>&1 | FileCheck %s -DTEXT='this kernel needs at least 512 bytes of scratch, but has 511'

// CHECK: options-invalid.mlir:{{[0-9]+:[0-9]+}}: error: [[TEXT]]
func.func @affine(%x: tensor<64x512xf16>) -> tensor<64x512xi8> {
  %two = arith.constant 2.0 : f16
  %q = quant_peft.affine_quantize %x scale %two offset %two : (tensor<64x512xf16>, f16, f16) -> tensor<64x512xi8>
  return %q : tensor<64x512xi8>
}

func.func @blocked(%key: tensor<!quant_peft.key<pallas>>) -> tensor<64x512xf32> {
  %u = quant_peft.sample_block uniform %key total [64, 512] block [32, 256] tile [16, 128]
      : tensor<!quant_peft.key<pallas>> -> tensor<64x512xf32>
  return %u : tensor<64x512xf32>
}
