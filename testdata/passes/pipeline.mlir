// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-declare-mesh=axes=stage:2 -tenzr-pipeline="axis=stage count=4 args=#1" | FileCheck %s

// Each stage gets its half of the stack, and passes activations on by a collective permute.
// CHECK-LABEL: func.func @scans
// CHECK:         sdy.manual_computation{{.*}}manual_axes={"stage"} (%{{.*}}: tensor<2x6x6xf32>
// CHECK:           stablehlo.dot_general {{.*}} (tensor<2x6xf32>, tensor<6x6xf32>)
// CHECK:           stablehlo.collective_permute{{.*}}[0, 1], [1, 0]
// CHECK:         tenzr.schedule = {axis = "stage", interleave = 1 : i32, layers = 4 : i32, microbatches = 4 : i32
func.func @scans(%stack: tensor<4x6x6xf32>, %x: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %four = stablehlo.constant dense<4> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %h = %x) : tensor<i32>, tensor<8x6xf32>
  cond {
    %1 = stablehlo.compare LT, %i, %four : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %1 : tensor<i1>
  } do {
    %1 = stablehlo.dynamic_slice %stack, %i, %zero, %zero, sizes = [1, 6, 6] : (tensor<4x6x6xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x6x6xf32>
    %2 = stablehlo.reshape %1 : (tensor<1x6x6xf32>) -> tensor<6x6xf32>
    %3 = stablehlo.dot_general %h, %2, contracting_dims = [1] x [0] : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32>
    %4 = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %4, %3 : tensor<i32>, tensor<8x6xf32>
  }
  return %0#1 : tensor<8x6xf32>
}

// -----

// expected-error @+1 {{its layers are unrolled}}
func.func @unrolled(%w: tensor<6x6xf32>, %x: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32>
  return %0 : tensor<8x6xf32>
}
