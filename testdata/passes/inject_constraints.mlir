// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -mlir-print-debuginfo -mlir-print-local-scope \
// RUN:   -tenzr-declare-mesh='axes=data:2,model:4,spare:2' \
// RUN:   -tenzr-inject-constraints='op={tanh,sine} spec=data,None,model' \
// RUN:   -tenzr-inject-constraints='scope=**/act shape=*,8,8 spec={model,data}p1,? replicated=spare optional' \
// RUN:   | FileCheck %s

// With no @main, each public function is an entry. The later pass overrides the earlier.
// CHECK-LABEL: func @first
// CHECK-NEXT:    %[[X:.*]] = stablehlo.tanh
// CHECK-NEXT:    %[[Y:.*]] = sdy.sharding_constraint %[[X]] <@mesh, [{"data"}, {}, {"model"}]> : tensor<8x8x8xf32> loc("up/tanh")
// CHECK-NEXT:    stablehlo.add %[[Y]], %[[Y]]
func.func @first(%x: tensor<8x8x8xf32>) -> tensor<8x8x8xf32> {
  %0 = stablehlo.tanh %x : tensor<8x8x8xf32> loc("up/tanh")
  %1 = stablehlo.add %0, %0 : tensor<8x8x8xf32>
  return %1 : tensor<8x8x8xf32>
}

// CHECK-LABEL: func @second
// CHECK-NEXT:    stablehlo.sine
// CHECK-NEXT:    sdy.sharding_constraint %0 <@mesh, [{"model", "data"}p1, {?}, {}], replicated={"spare"}>
// CHECK-NEXT:    return
func.func @second(%x: tensor<8x8x8xf32>) -> tensor<8x8x8xf32> {
  %0 = stablehlo.sine %x : tensor<8x8x8xf32> loc("mlp/act/sin")
  return %0 : tensor<8x8x8xf32>
}

// -----

// expected-error @+1 {{is longer than the rank, 1, of tanh f32[8]}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.tanh %x : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// expected-error @+1 {{matches no value}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.cosine %x : tensor<8xf32>
  return %0 : tensor<8xf32>
}
