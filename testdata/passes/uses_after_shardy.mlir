// What Shardy makes of a constraint on one use. docs/values.md describes it, and the planner relies on it.

// RUN: tenzr-opt %s -tenzr-inject-constraints='op=cosine operand=0 spec=a,None' -sdy-propagation-pipeline | FileCheck %s --check-prefix=MOVED
// RUN: tenzr-opt %s -tenzr-inject-constraints='op=cosine operand=0 spec=a,None then=None,b' -sdy-propagation-pipeline | FileCheck %s --check-prefix=ROUTED
// RUN: tenzr-opt %s -tenzr-inject-constraints='op=cosine operand=0 spec=a,None then=None,b' -tenzr-inject-constraints='op=tanh spec=b,a' -sdy-propagation-pipeline | FileCheck %s --check-prefix=KEPT

// MOVED: stablehlo.tanh %arg0 {{.*}}[{"a"}, {}]
// MOVED: stablehlo.sine %0 {{.*}}[{"a"}, {}]

// ROUTED: stablehlo.cosine %[[LAST:[0-9]+]]
// ROUTED: stablehlo.negate %[[LAST]] {{.*}}[{}, {"b"}]

// KEPT: stablehlo.sine %[[OWN:[0-9]+]] {{.*}}[{"b"}, {"a"}]
// KEPT: stablehlo.cosine {{.*}}[{}, {"b"}]
// KEPT: stablehlo.negate %[[OWN]] {{.*}}[{"b"}, {"a"}]
sdy.mesh @mesh = <["a"=2, "b"=4]>
func.func @main(%x: tensor<8x8xf32>) -> (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) {
  %0 = stablehlo.tanh %x : tensor<8x8xf32>
  %1 = stablehlo.sine %0 : tensor<8x8xf32>
  %2 = stablehlo.cosine %0 : tensor<8x8xf32>
  %3 = stablehlo.negate %0 : tensor<8x8xf32>
  return %1, %2, %3 : tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>
}
