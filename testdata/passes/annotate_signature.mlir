// RUN: tenzr-opt %s -split-input-file -verify-diagnostics \
// RUN:   -tenzr-annotate-signature='arg=w* spec=...,model' \
// RUN:   -tenzr-annotate-signature='result=#1 like=w0' | FileCheck %s

// CHECK:      @main(%arg0: tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"model"}]>, tf.aliasing_output = 0 : i32},
// CHECK-SAME:       %arg1: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"model"}]>},
// CHECK-SAME:       %arg2: tensor<8xf32>)
// CHECK-SAME:   -> (tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"model"}]>},
// CHECK-SAME:       tensor<8x8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"model"}]>})
sdy.mesh @mesh = <["model"=4]>
func.func @main(%w0: tensor<8x8xf32> {tf.aliasing_output = 0 : i32} loc("w0"),
                %w1: tensor<8xf32> loc("w1"), %x: tensor<8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>) {
  return %w0, %w0 : tensor<8x8xf32>, tensor<8x8xf32>
}

// -----

// expected-error @+1 {{has size 6, which model=4 does not divide}}
sdy.mesh @mesh = <["model"=4]>
func.func @main(%w0: tensor<6xf32> loc("w0")) { return }

// -----

// expected-error @+1 {{Run tenzr-declare-mesh first}}
func.func @main(%w0: tensor<8xf32> loc("w0")) { return }
