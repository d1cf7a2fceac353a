// RUN: tenzr-opt %s -split-input-file -verify-diagnostics -tenzr-align-branches | FileCheck %s

// CHECK:      %[[A:.*]] = sdy.sharding_constraint %arg1 <@mesh, [{"x"}]>
// CHECK-NEXT: sdy.sharding_constraint %[[A]] <@mesh, [{?}]> {tenzr.branch_end}
// CHECK:      %[[B:.*]] = sdy.sharding_constraint %arg1 <@mesh, [{}]>
// CHECK-NEXT: sdy.sharding_constraint %[[B]] <@mesh, [{?}]> {tenzr.branch_end}
sdy.mesh @mesh = <["x"=4]>
func.func @main(%p: tensor<i1>, %x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "stablehlo.if"(%p) ({
    %1 = sdy.sharding_constraint %x <@mesh, [{"x"}]> : tensor<8xf32>
    stablehlo.return %1 : tensor<8xf32>
  }, {
    %2 = sdy.sharding_constraint %x <@mesh, [{}]> : tensor<8xf32>
    stablehlo.return %2 : tensor<8xf32>
  }) : (tensor<i1>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// expected-error @+1 {{several meshes. Choose with mesh=: a, b}}
sdy.mesh @a = <["x"=4]>
sdy.mesh @b = <["y"=4]>
func.func @main() { return }
