// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-microbatch="count=4 args=#1" | FileCheck %s
// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-microbatch="count=2 args=#1" -tenzr-microbatch="count=4 args=#1" | FileCheck %s

// The gradient is accumulated in f32, and the update runs once.
// CHECK-LABEL: func.func @accumulates
// CHECK:         %[[LOOP:.*]]:2 = stablehlo.while(%[[TRIP:.*]] = %{{.*}}, %[[SUM:.*]] = %{{.*}}) : tensor<i32>, tensor<6x6xf32>
// CHECK:           %[[GROUPED:.*]] = stablehlo.reshape %arg1 {{.*}} -> tensor<2x4x6xbf16>
// CHECK:           stablehlo.dynamic_slice %[[GROUPED]], %{{.*}}, %[[TRIP]], %{{.*}}, sizes = [2, 1, 6]
// CHECK:           stablehlo.dot_general {{.*}} (tensor<2x6xbf16>, tensor<6x6xbf16>) -> tensor<2x6xbf16>
// CHECK:           %[[PART:.*]] = stablehlo.dot_general {{.*}} (tensor<2x6xbf16>, tensor<2x6xbf16>) -> tensor<6x6xbf16>
// CHECK-NEXT:      %[[WIDE:.*]] = stablehlo.convert %[[PART]]
// CHECK-NEXT:      stablehlo.add %[[WIDE]], %[[SUM]]
// CHECK:         %[[TOTAL:.*]] = stablehlo.convert %[[LOOP]]#1
// CHECK-NEXT:    stablehlo.subtract %arg0, %[[TOTAL]]
func.func @accumulates(%w: tensor<6x6xbf16>, %x: tensor<8x6xbf16>) -> tensor<6x6xbf16> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x6xbf16>, tensor<6x6xbf16>) -> tensor<8x6xbf16>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [0] x [0] : (tensor<8x6xbf16>, tensor<8x6xbf16>) -> tensor<6x6xbf16>
  %2 = stablehlo.subtract %w, %1 : tensor<6x6xbf16>
  return %2 : tensor<6x6xbf16>
}

// -----

// A cheap total comes first, and the results for each example are collected.
// CHECK-LABEL: func.func @collects
// CHECK:         %[[TOTAL:.*]] = stablehlo.reduce(%arg1 {{.*}} (tensor<8xf32>, tensor<f32>) -> tensor<f32>
// CHECK:         %[[LOOP:.*]]:2 = stablehlo.while{{.*}} : tensor<i32>, tensor<2x4xf32>
// CHECK:           stablehlo.broadcast_in_dim %[[TOTAL]], {{.*}} -> tensor<2xf32>
// CHECK:           stablehlo.divide {{.*}} : tensor<2xf32>
// CHECK:           stablehlo.dynamic_update_slice
// CHECK:         stablehlo.reshape %[[LOOP]]#1 {{.*}} -> tensor<8xf32>
func.func @collects(%zero: tensor<f32>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<8xf32>, tensor<f32>) -> tensor<f32>
  %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<8xf32>
  %2 = stablehlo.divide %x, %1 : tensor<8xf32>
  return %2 : tensor<8xf32>
}

// -----

// PyTorch's layer norm is a batch norm with a feature for each token.
// CHECK-LABEL: func.func @layer_norm
// CHECK:           "stablehlo.batch_norm_training"{{.*}} (tensor<1x2x6xf32>, tensor<2xf32>, tensor<2xf32>) -> (tensor<1x2x6xf32>, tensor<2xf32>, tensor<2xf32>)
func.func @layer_norm(%one: tensor<f32>, %x: tensor<8x6xf32>) -> tensor<1x8x6xf32> {
  %0 = stablehlo.reshape %x : (tensor<8x6xf32>) -> tensor<1x8x6xf32>
  %1 = stablehlo.broadcast_in_dim %one, dims = [] : (tensor<f32>) -> tensor<8xf32>
  %2:3 = "stablehlo.batch_norm_training"(%0, %1, %1) {epsilon = 1.0e-5 : f32, feature_index = 1 : i64}
    : (tensor<1x8x6xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<1x8x6xf32>, tensor<8xf32>, tensor<8xf32>)
  return %2#0 : tensor<1x8x6xf32>
}

// -----

// expected-error @+1 {{dot_general in "loss" at model.py:7 has the batch in different dimensions}}
func.func @contrastive(%unused: tensor<f32>, %x: tensor<8x6xf32>) -> tensor<8x8xf32> {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [1] : (tensor<8x6xf32>, tensor<8x6xf32>) -> tensor<8x8xf32> loc("loss/dot_general"("model.py":7:0))
  return %0 : tensor<8x8xf32>
}
