// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-route-experts="platform=cuda" | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-route-experts="platform=tpu" | FileCheck %s --check-prefixes=CHECK,TPU

// Each of two devices sorts its own 16 rows. A GPU multiplies a first block of 2 rows for each
// expert, and 8 further blocks.
// CHECK-LABEL: module attributes {tenzr.experts}
// CHECK-NOT:     stablehlo.sort
// CHECK:         sdy.manual_computation
// CHECK:           stablehlo.sort
// CHECK:           (tensor<16xi32>, tensor<16xi32>)
// GPU:             stablehlo.dot_general {{.*}} (tensor<2x2x4xf32>, tensor<2x4x6xf32>)
// GPU:             stablehlo.dot_general {{.*}} (tensor<8x2x4xf32>, tensor<8x4x6xf32>)
// TPU:             composite "chlo.ragged_dot"{{.*}} (tensor<16x4xf32>, tensor<2x4x6xf32>, tensor<2xi32>)
// GPU-NOT:       ragged_dot
// CHECK-NOT:     stablehlo.sort
// CHECK:         return
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<32x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}, %w: tensor<2x4x6xf32>, %experts: tensor<32xui32>) -> tensor<32x6xf32> {
  %iota = stablehlo.iota dim = 0 : tensor<32xi32>
  %sorted:2 = "stablehlo.sort"(%experts, %iota) <{dimension = 0 : i64}> ({
  ^bb0(%a: tensor<ui32>, %b: tensor<ui32>, %i: tensor<i32>, %j: tensor<i32>):
    %less = stablehlo.compare LT, %a, %b : (tensor<ui32>, tensor<ui32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) : (tensor<32xui32>, tensor<32xi32>) -> (tensor<32xui32>, tensor<32xi32>)
  %zeros = stablehlo.constant dense<0> : tensor<2xi32>
  %ones = stablehlo.constant dense<1> : tensor<32xi32>
  %sizes = "stablehlo.scatter"(%zeros, %experts, %ones) <{scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %sum = stablehlo.add %a, %b : tensor<i32>
    stablehlo.return %sum : tensor<i32>
  }) : (tensor<2xi32>, tensor<32xui32>, tensor<32xi32>) -> tensor<2xi32>
  %rows = "stablehlo.gather"(%x, %sorted#1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 4>}> : (tensor<32x4xf32>, tensor<32xi32>) -> tensor<32x4xf32>
  %y = "chlo.ragged_dot"(%rows, %w, %sizes) <{ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>}> : (tensor<32x4xf32>, tensor<2x4x6xf32>, tensor<2xi32>) -> tensor<32x6xf32>
  %empty = stablehlo.constant dense<0.0> : tensor<32x6xf32>
  %out = "stablehlo.scatter"(%empty, %sorted#1, %y) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %b : tensor<f32>
  }) : (tensor<32x6xf32>, tensor<32xi32>, tensor<32x6xf32>) -> tensor<32x6xf32>
  return %out : tensor<32x6xf32>
}

// -----

// expected-error @+1 {{XLA cannot run recursive calls}}
func.func @main() {
  call @main() : () -> ()
  return
}
