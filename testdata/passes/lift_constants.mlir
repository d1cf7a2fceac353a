// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-lift-constants='min-bytes=16' -mlir-print-debuginfo -mlir-print-local-scope | FileCheck %s

// CHECK:      @main(%arg0: tensor<4xf32> loc("x"), %arg1: tensor<4xf32> loc("['constants/net/dense/0']"))
// CHECK-NEXT:   call @layer(%arg0, %arg1)
// CHECK:      @layer(
// CHECK-NEXT:   %[[ZEROS:.*]] = stablehlo.constant dense<0.000000e+00>
// CHECK-NEXT:   stablehlo.multiply %arg0, %arg1
func.func @main(%x: tensor<4xf32> loc("x")) -> tensor<4xf32> {
  %0 = call @layer(%x) : (tensor<4xf32>) -> tensor<4xf32> loc("net/jit(layer)")
  return %0 : tensor<4xf32>
}
func.func private @layer(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = stablehlo.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %zeros = stablehlo.constant dense<0.0> : tensor<4xf32>
  %0 = stablehlo.multiply %x, %w : tensor<4xf32> loc("dense/mul")
  %1 = stablehlo.maximum %0, %zeros : tensor<4xf32>
  return %1 : tensor<4xf32>
}

// -----

// expected-error @+1 {{recursive calls: @main -> @main}}
func.func @main() {
  call @main() : () -> ()
  return
}
