// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-guard-xla-faults | FileCheck %s
// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-guard-xla-faults -tenzr-guard-xla-faults | FileCheck %s

// The op's own sharding moves behind the guard.
// CHECK-LABEL: func.func @interior_padding
// CHECK-NEXT:    %[[IN:.*]] = sdy.sharding_constraint %arg0 <@mesh, [{}, {?}]> {tenzr.guard = "interior_pad"}
// CHECK-NEXT:    %[[PAD:.*]] = stablehlo.pad %[[IN]], %arg1, low = [0, 1], high = [3, 1], interior = [1, 0] :
// CHECK-NEXT:    %[[OUT:.*]] = sdy.sharding_constraint %[[PAD]] <@mesh, [{}, {?}]> {tenzr.guard = "interior_pad"}
// CHECK-NEXT:    %[[OWN:.*]] = sdy.sharding_constraint %[[OUT]] <@mesh, [{"x"}, {}]> :
// CHECK-NEXT:    return %[[OWN]]
sdy.mesh @mesh = <["x"=2]>
func.func @interior_padding(%x: tensor<8x6xf32>, %v: tensor<f32>) -> tensor<18x8xf32> {
  %0 = stablehlo.pad %x, %v, low = [0, 1], high = [3, 1], interior = [1, 0] {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x"}, {}]>]>} : (tensor<8x6xf32>, tensor<f32>) -> tensor<18x8xf32>
  return %0 : tensor<18x8xf32>
}

// -----

// CHECK-LABEL: func.func @update
// CHECK-NEXT:    %[[LAST:.*]] = stablehlo.constant {tenzr.guard = "update_out_of_bounds"} dense<6>
// CHECK-NEXT:    %[[ZERO:.*]] = stablehlo.constant {tenzr.guard = "update_out_of_bounds"} dense<0>
// CHECK-NEXT:    %[[AT:.*]] = stablehlo.clamp %[[ZERO]], %arg2, %[[LAST]] {tenzr.guard = "update_out_of_bounds"}
// CHECK-NEXT:    stablehlo.dynamic_update_slice %arg0, %arg1, %[[AT]], %arg2
sdy.mesh @mesh = <["x"=2]>
func.func @update(%x: tensor<8x4xf32>, %rows: tensor<2x4xf32>, %at: tensor<ui8>) -> tensor<8x4xf32> {
  %0 = stablehlo.dynamic_update_slice %x, %rows, %at, %at : (tensor<8x4xf32>, tensor<2x4xf32>, tensor<ui8>, tensor<ui8>) -> tensor<8x4xf32>
  return %0 : tensor<8x4xf32>
}

// -----

// Only the first dimension has padding that may be negative.
// CHECK-LABEL: func.func @dynamic_padding
// CHECK:         sdy.sharding_constraint %arg0 <@mesh, [{}, {?}]> {tenzr.guard = "cropped_window,trimmed_end"}
// CHECK-NEXT:    stablehlo.dynamic_pad
sdy.mesh @mesh = <["x"=2]>
func.func @dynamic_padding(%x: tensor<?x4xf32>, %v: tensor<f32>, %n: tensor<1xi64>) -> tensor<?x4xf32> {
  %none = stablehlo.constant dense<0> : tensor<2xi64>
  %zero = stablehlo.constant dense<0> : tensor<1xi64>
  %high = stablehlo.concatenate %n, %zero, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
  %0 = stablehlo.dynamic_pad %x, %v, %none, %high, %none : (tensor<?x4xf32>, tensor<f32>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x4xf32>
  return %0 : tensor<?x4xf32>
}

// -----

// A maximum compares integer keys, so that its all-reduce keeps NaN.
// CHECK-LABEL: func.func @maximum
// CHECK:         %[[KEYS:.*]] = stablehlo.select {{.*}} {tenzr.guard = "dropped_init,lost_nan"} : tensor<8xi1>, tensor<8xi16>
// CHECK:         %[[INIT:.*]] = stablehlo.select {{.*}} {tenzr.guard = "dropped_init,lost_nan"} : tensor<i1>, tensor<i16>
// CHECK-NEXT:    stablehlo.reduce(%[[KEYS]] init: %[[INIT]]) applies stablehlo.maximum across dimensions = [0] {tenzr.float_type = bf16}
// CHECK:         %[[FLOAT:.*]] = stablehlo.select {{.*}} {tenzr.guard = "dropped_init,lost_nan"} : tensor<i1>, tensor<bf16>
// CHECK:         stablehlo.maximum %[[FLOAT]], 
sdy.mesh @mesh = <["x"=2]>
func.func @maximum(%x: tensor<8xbf16>, %init: tensor<bf16>) -> tensor<bf16> {
  %0 = stablehlo.reduce(%x init: %init) applies stablehlo.maximum across dimensions = [0] : (tensor<8xbf16>, tensor<bf16>) -> tensor<bf16>
  return %0 : tensor<bf16>
}

// -----

// CHECK-LABEL: func.func @sum_from_an_argument
// CHECK:         %[[ZERO:.*]] = stablehlo.select
// CHECK-NEXT:    %[[SUM:.*]] = stablehlo.reduce(%arg0 init: %[[ZERO]])
// CHECK-NEXT:    %[[INIT:.*]] = stablehlo.broadcast_in_dim %arg1
// CHECK-NEXT:    stablehlo.add %[[SUM]], %[[INIT]] {tenzr.guard = "repeated_init"}
sdy.mesh @mesh = <["x"=2]>
func.func @sum_from_an_argument(%x: tensor<8x4xf32>, %init: tensor<f32>) -> tensor<4xf32> {
  %0 = stablehlo.reduce(%x init: %init) applies stablehlo.add across dimensions = [0] : (tensor<8x4xf32>, tensor<f32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: func.func @edge_padding
// CHECK-NEXT:    stablehlo.pad
// CHECK-NEXT:    return
sdy.mesh @mesh = <["x"=2]>
func.func @edge_padding(%x: tensor<8xf32>, %v: tensor<f32>) -> tensor<10xf32> {
  %0 = stablehlo.pad %x, %v, low = [1], high = [1], interior = [0] : (tensor<8xf32>, tensor<f32>) -> tensor<10xf32>
  return %0 : tensor<10xf32>
}

// -----

// expected-error @+1 {{The module has no sdy.mesh}}
func.func @main() { return }
