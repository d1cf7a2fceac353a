// Our passes and native ones mix, as flags or in a pipeline.
// RUN: tenzr-opt -cse %s --tenzr-declare-mesh='axes=x:4' -tenzr-inject-constraints='op=tanh spec=x count=1' -sdy-propagation-pipeline | FileCheck %s
// RUN: tenzr-opt --pass-pipeline='builtin.module(func.func(cse), tenzr-declare-mesh{axes=x:4}, symbol-dce, tenzr-declare-mesh{axes=x:4}, tenzr-inject-constraints{op=tanh spec={x} count=1}, sdy-propagation-pipeline)' < %s | FileCheck %s

// CHECK:      @main(%arg0: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>})
// CHECK-NEXT:   stablehlo.tanh
// CHECK-NOT:    stablehlo.tanh
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.tanh %x : tensor<8xf32>
  %1 = stablehlo.tanh %x : tensor<8xf32>
  %2 = stablehlo.add %0, %1 : tensor<8xf32>
  return %2 : tensor<8xf32>
}
